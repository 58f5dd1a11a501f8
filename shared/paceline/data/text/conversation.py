"""Reads a conversation, in any of its usual spellings, into the form that chat templates take.

A message that is no target has `"train": false`. Whatever cannot be kept raises `BadConversation`.
"""

import ast
import re
from contextlib import suppress
from typing import Any

import orjson

from paceline.base.values import Json
from paceline.data.records import is_null

SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "system_instruction", "systemPrompt")
TEMPLATE_COLUMNS = ("history", "tools", "functions", "documents")
"""Only a chat template can render these."""
BESIDE_MESSAGES = (*SYSTEM_COLUMNS, *TEMPLATE_COLUMNS, "chat_template_kwargs")
"""The columns that belong to a record's conversation."""
TEMPLATE_KEYS = ("tools", "functions", "function_calls", "documents", "tool_plan", "tool_responses")
"""Parts of a message that some templates render as they are."""
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai"), "assistant"),
    **dict.fromkeys(("bard", "bing"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "environment"), "tool"),
    **dict.fromkeys(("function_response", "tool_response"), "tool"),
}
_TARGET_FLAGS = ("weight", "loss", "train", "training", "trainable", "loss_mask", "step_loss_mask")
_CALL_KEYS = ("tool_calls", "toolCalls", "tool_call", "function_call", "functionCall", "functionCalls")
_TRUTH = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_NO_ANSWER = "the conversation has no message from the assistant"
_STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")


class BadConversation(Exception):
    pass


def conversation_record(items: list[Any], beside: Json) -> dict[str, str]:
    """`messages`, and any `variables` for the template, as JSON.

    ShareGPT's form holds calls and tools as text, so there `as_text` is for a template that has no tools.
    """
    messages = [*_opening(beside, items), *map(read_message, items)]
    if not any(is_target(message) or message["role"] == "call" for message in messages):
        marked = any(message["role"] == "assistant" for message in messages)
        raise BadConversation("every answer is marked as no target" if marked else _NO_ANSWER)
    if any((is_target(message) or message["role"] == "call") and _is_empty(message) for message in messages):
        raise BadConversation("an answer is empty")
    is_sharegpt = any("from" in item for item in items)
    variables = _decoded(beside.get("chat_template_kwargs")) or {}
    if not isinstance(variables, dict):
        raise BadConversation("'chat_template_kwargs' is not an object")
    tools = _tools(beside, are_bare=is_sharegpt) or _tools(variables, are_bare=is_sharegpt)
    variables = {key: value for key, value in variables.items() if key != "tools"}
    if documents := _decoded(beside.get("documents")):
        variables["documents"] = documents
    record: Json = {"messages": [_with_tool_calls(message) for message in messages]}
    if (tools and is_sharegpt) or any(message["role"] == "call" for message in messages):
        record["as_text"] = _as_text(messages, tools)
    if tools or variables:
        record["variables"] = variables | ({"tools": tools} if tools else {})
    try:
        return {key: orjson.dumps(value).decode() for key, value in record.items()}
    except TypeError as error:
        raise BadConversation(f"the conversation holds what JSON cannot ({error})") from None


def is_target(message: Json) -> bool:
    return message["role"] == "assistant" and message.get("train") is not False


def holds_messages(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and bool(_STARTS_AS_MESSAGES.match(cell)))


def message_list(cell: Any, column: str | int) -> list[Json]:
    """A cell of a table holds it as JSON or as pandas prints it; `datasets` may hold a list for each key."""
    items = _decoded(cell)
    if isinstance(items, dict) and all(isinstance(values, list) for values in items.values()):
        with suppress(ValueError):
            items = [dict(zip(items, values, strict=True)) for values in zip(*items.values(), strict=True)]
    if not isinstance(items, list) or not all(isinstance(each, dict) for each in map(_decoded, items)):
        raise BadConversation(f"{column!r} is not a list of messages, each with a role and a content")
    return list(map(_decoded, items))


def has_content(cell: Any) -> bool:
    return bool(_decoded(cell))


def read_message(item: Json) -> Json:
    role, content = item.get("role"), item.get("content")
    if len(item) == 2 and role in ("system", "user", "assistant") and isinstance(content, str):
        return {"role": role, "content": content}
    message = {key: value for key, value in item.items() if not is_null(value)}
    spelt = _take(message, "role", "from", "speaker")
    if not (role := _ROLES.get(re.sub("[- ]", "_", str(spelt).strip().lower()))):
        raise BadConversation(
            f"a message has an unknown role ({spelt!r:.40}); use system, user, assistant or tool"
        )
    if any(message.get(key) and not isinstance(message[key], str) for key in REASONING_KEYS):
        raise BadConversation("a message has reasoning that is not text")
    contents = [_take(message, "content", "value", "text"), message.pop("refusal", None) or None]
    if texts := [_as_content(each, role, message) for each in contents if each is not None]:
        message["content"] = "\n\n".join(filter(None, texts))
    if calls := _take_calls(message):
        message["tool_calls"] = calls
    if reasoning := next((message[key] for key in REASONING_KEYS if message.get(key)), None):
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}  # As transformers does.
    if not texts and _is_empty(message):
        raise BadConversation("a message has no content")
    return {"role": role, **message} if _is_trained(message) else {"role": role, **message, "train": False}


def _is_empty(message: Json) -> bool:
    others = (message.get(key) for key in ("tool_calls", "reasoning_content", *TEMPLATE_KEYS))
    return not (message.get("content", "").strip() or any(map(has_content, others)))


def _take_calls(message: Json) -> list[Json]:
    """`function_calls` may be text in a model's own syntax, which is left to the template."""
    has_list = isinstance(_decoded(message.get("function_calls")), list)
    calls: list[Json] = []
    for key in (*_CALL_KEYS, *["function_calls"] * has_list):
        found = _decoded(message.pop(key, None)) or []
        if calls:  # An export may give the same calls under an older key too.
            continue
        for call in found if isinstance(found, list) else [found]:
            if not _is_call(call):
                raise BadConversation(f"{key!r} is not a list of calls, each with a name")
            is_whole = key == "tool_calls" or "function" in call
            calls.append(call if is_whole else {"type": "function", "function": call})
    return calls


def _is_trained(message: Json) -> bool:
    flags = [_TRUTH.get(str(message.pop(key)).lower()) for key in _TARGET_FLAGS if key in message]
    if None in flags:
        raise BadConversation("a message has a weight that is neither 0 nor 1")
    masked = _TRUTH.get(str(message.pop("masked", None) or False).lower())
    if not isinstance(mask := message.pop("mask", False), bool) or masked is None:
        raise BadConversation("a message has a mask that is not true or false; give it a weight of 0 or 1")
    return all(flags) and not mask and not masked


def _take(message: Json, *keys: str) -> Any:
    return next((message.pop(key) for key in keys if key in message), None)


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and bool(part.keys() & {"text", "image_url"})


def _is_call(call: Any) -> bool:
    function = call.get("function", call) if isinstance(call, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _as_content(value: Any, role: str, message: Json) -> str:
    if isinstance(value, list) and (role != "tool" or all(map(_is_part, value))):
        return _join_parts(value, message)
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) or role in ("tool", "call"):
        with suppress(TypeError):
            return orjson.dumps(value).decode()
    raise BadConversation(f"a message holds {type(value).__name__}, not text")


def _join_parts(parts: list[Any], message: Json) -> str:
    """Reasoning among them goes into `message`."""
    texts = []
    for part in parts:
        match part:
            case {"type": "thinking" | "reasoning"} if isinstance(
                text := part.get("thinking") or part.get("text"), str
            ):
                message["reasoning_content"] = message.get("reasoning_content", "") + text
            case (
                str(text)
                | {"text": str(text)}
                | {"refusal": str(text)}
                | {"type": "text", "content": str(text)}
            ):
                texts.append(text)
            case _:
                kind = part.get("type") if isinstance(part, dict) else type(part).__name__
                raise BadConversation(f"a message has a part that is not text ({kind!r:.40})")
    return "".join(texts)


def _opening(beside: Json, items: list[Json]) -> list[Json]:
    """The system prompt, unless the messages repeat it, and the earlier turns of Alpaca's form."""
    system = next(filter(None, map(beside.get, SYSTEM_COLUMNS)), None)
    opening = [read_message({"role": "system", "content": system})] if system else []
    if opening == list(map(read_message, items[: len(opening)])):
        opening = []
    history = _decoded(beside.get("history")) or []
    if not isinstance(history, list):
        raise BadConversation("'history' is not a list of earlier turns")
    for turn in history:
        match turn:
            case dict():
                opening.append(read_message(turn))
            case [question, answer]:
                opening += map(
                    read_message,
                    ({"role": "user", "content": question}, {"role": "assistant", "content": answer}),
                )
            case _:
                raise BadConversation("'history' is not a list of earlier turns")
    return opening


def _tools(beside: Json, *, are_bare: bool) -> list[Json]:
    listed = _decoded(beside.get("tools")) or _decoded(beside.get("functions")) or []
    tools = []
    for tool in map(_decoded, listed if isinstance(listed, list) else [listed]):
        function = _decoded(tool.get("function", tool)) if isinstance(tool, dict) else None
        if not isinstance(function, dict):
            raise BadConversation("'tools' is not a list of definitions")
        if "function" in tool:
            tool = tool | {"function": function}
        elif are_bare or not has_content(beside.get("tools")):
            tool = {"type": "function", "function": tool}
        tools.append(tool)
    return tools


def _with_tool_calls(message: Json) -> Json:
    """ShareGPT has a role for calls, whose text is one call or a list of them."""
    if message["role"] != "call":
        return message
    spelt = _decoded(message.get("content"))
    calls = spelt if isinstance(spelt, list) else [spelt]
    if not calls or not all(isinstance(call, dict) and "name" in call and _is_call(call) for call in calls):
        return message | {"role": "assistant"}
    tool_calls = [{"type": "function", "function": {"arguments": {}} | call} for call in calls]
    return message | {"role": "assistant", "content": "", "tool_calls": tool_calls}


def _as_text(messages: list[Json], tools: list[Json]) -> list[Json]:
    first, *rest = [each | {"role": "assistant"} if each["role"] == "call" else each for each in messages]
    if not tools:
        return [first, *rest]
    listed = "Tools: " + orjson.dumps([tool.get("function", tool) for tool in tools]).decode()
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{listed}"}, *rest]
    return [{"role": "system", "content": listed}, first, *rest]


def _decoded(cell: Any) -> Any:
    """What a text spells in JSON or in Python; else the cell as it is."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{", "null")):
        return cell
    with suppress(ValueError):
        return orjson.loads(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(re.sub(r"\}\s*\n\s*\{", "}, {", cell.strip()))  # NumPy prints no commas.
    return cell
