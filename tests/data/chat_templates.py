"""Small chat templates, each with the habits of one family of models."""

CALLS = (
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>"
    "{% endfor %}"
)
BODY = "{{ m.content }}" + CALLS
TOOLS = "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
MARKERS = [
    *("<|s|>", "<|e|>", "<bos>", "<|user|>", "<|assistant|>", "<|system|>", "<|tool|>", "<|return|>"),
    *("<|call|>", "[INST]", "[/INST]", "<|calls_end|>"),
]
END = "<|endoftext|>"


def each(turn):
    return "{% for m in messages %}" + turn + "{% endfor %}"


def prompting(text):
    return "{% if add_generation_prompt %}" + text + "{% endif %}"


LAST_QUESTION = "{% set last = namespace(at=0) %}" + each(
    "{% if m.role == 'user' %}{% set last.at = loop.index0 %}{% endif %}"
)

FAMILIES = {
    "chatml": TOOLS + each("<|s|>{{ m.role }}\n" + BODY + "<|e|>{{ '\\n' }}") + prompting("<|s|>assistant\n"),
    "headers, trimmed": "{{ bos_token }}"
    + TOOLS
    + each("<|s|>{{ m.role }}\n\n{{ m.content | trim }}" + CALLS + "<|e|>")
    + prompting("<|s|>assistant\n\n"),
    "thinking in the last turns": TOOLS
    + LAST_QUESTION
    + each(
        "<|s|>{{ m.role }}\n{% set text = (m.content or '').split('</think>')[-1] %}"
        "{% if m.role == 'assistant' and loop.index0 > last.at and (loop.last or m.reasoning_content) %}"
        "<think>{{ m.reasoning_content }}</think>{% endif %}{{ text }}" + CALLS + "<|e|>{{ '\\n' }}"
    )
    + prompting("<|s|>assistant\n"),
    "system and tools move to the last question": "{{ bos_token }}"
    + LAST_QUESTION
    + each(
        "{% if m.role == 'assistant' %}" + BODY + "{{ eos_token }}{% elif m.role != 'system' %}"
        "{% if loop.index0 == last.at %}" + TOOLS + "{% endif %}[INST]"
        "{% if loop.index0 == last.at and messages[0].role == 'system' %}"
        "{{ messages[0].content }}: {% endif %}{{ m.content }}[/INST]{% endif %}"
    ),
    "an end of text closes it": TOOLS
    + each("<|{{ m.role }}|>\n" + BODY + "<|e|>")
    + "{% if add_generation_prompt %}<|assistant|>\n{% else %}{{ eos_token }}{% endif %}",
    "the prompt opens a thought": TOOLS
    + each("<|{{ m.role }}|>" + BODY + "{% if m.tool_calls %}<|calls_end|>{% endif %}{{ eos_token }}")
    + prompting("<|assistant|><think>"),
    "channels": TOOLS
    + each(
        "<|s|>{{ m.role }}:" + BODY + "{% if m.tool_calls %}<|call|>"
        "{% elif loop.last and m.role == 'assistant' and not add_generation_prompt %}<|return|>"
        "{% else %}<|e|>{% endif %}"
    )
    + prompting("<|s|>assistant:"),
    "renamed roles": "{{ bos_token }}"
    + TOOLS
    + each("<|s|>{{ 'model' if m.role == 'assistant' else m.role }}\n" + BODY + "{{ turn_token }}")
    + prompting("<|s|>model\n"),
    "plain words": TOOLS
    + each("{{ m.role | upper }}:\n" + BODY + "{{ eos_token if m.role == 'assistant' else ' ' }}")
    + prompting("ASSISTANT:\n"),
    "generation tags": TOOLS
    + each(
        "<|{{ m.role }}|>{% if m.role == 'assistant' %}{% generation %}" + BODY + "<|e|>{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}"
    )
    + prompting("<|assistant|>"),
    "a default system prompt": "{% if messages[0].role != 'system' %}<|system|>Help.{% endif %}"
    + TOOLS
    + each("{% if m.role == 'none' %}{% continue %}{% endif %}<|{{ m.role }}|>" + BODY + "<|e|>")
    + prompting("<|assistant|>"),
    "a count of the turns": "{{ messages | length }} turns, {{ sep_token }}{{ pad_token }}"
    + TOOLS
    + each("<|{{ m.role }}|>" + BODY + "<|e|>")
    + prompting("<|assistant|>"),
}
