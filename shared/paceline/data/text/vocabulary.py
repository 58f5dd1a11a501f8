"""A tokenizer and its special tokens, without transformers.

Whatever a tokenizer.json says about truncation, padding or dropout is switched off: every token of a
text arrives, and always the same ones. A special token that is spelt out in a text stays text.
"""

import json
import re
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from paceline.base.digest import digest
from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.storage.model_files import read_from_hub, read_text

END_OF_TEXT = "<|endoftext|>"

_USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[EOS]", "<|eos|>", "[SEP]")
_KEPT_SETTINGS = ("model_max_length", "padding_side")
_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", *_TEMPLATE_FILES.values())


class Vocabulary:
    def __init__(self, name: str, texts: dict[str, str]) -> None:
        """`texts` are those of `FILES`. One that is missing is empty."""
        self.name, self._texts = name, texts
        spec, self._token_map = texts["tokenizer.json"], self._json("special_tokens_map.json")
        settings = self._json("tokenizer_config.json") or self._token_map
        self._settings = settings = {"eos_token": self._token_map.get("eos_token")} | settings
        self.tokenizer = _parse(name, spec)
        before, after = self._frame()
        self.eos_id = self._find_eos(after)
        named_bos_id = self._id_of("bos_token") if settings.get("add_bos_token") else None
        self.bos_id = before[0] if before else named_bos_id
        self._adds_bos = bool(before)
        pad_id = self._id_of("pad_token")
        self.pad_id = self.eos_id if pad_id is None else pad_id
        self._mark_special(self.eos_id)
        self.size: int = max(self.tokenizer.get_vocab().values()) + 1
        of_ids = digest(spec, self.bos_id, self.eos_id, self.pad_id, settings.get("chat_template"))
        self.digest = f"{of_ids}-{digest(self.templates, self.templates and self.special_tokens)}"

    def encode(self, text: str) -> list[int]:
        return list(self.text_tokenizer.encode(text, add_special_tokens=False).ids)

    def encode_marked(self, text: str) -> list[int]:
        """The special tokens that it spells out become their ids."""
        return list(self.marked_tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Iterable[int]) -> str:
        return str(self.tokenizer.decode([int(token) for token in ids], skip_special_tokens=False))

    @cached_property
    def text_tokenizer(self) -> Any:
        """For encoding only: a tokenizer that gives no special token, whatever the text spells."""
        special = set(self.markers.values())
        if not isinstance(self.tokenizer.model, models.Unigram | models.WordLevel):
            return self.tokenizer
        # These models hold the special tokens as ordinary pieces too, so a copy spells them otherwise.
        spec = json.loads(self.tokenizer.to_str())
        model = spec["model"]
        hidden = {token: f"\0{token}\0" for token in special - {model.get("unk_token")}}
        if isinstance(model["vocab"], dict):
            model["vocab"] = {hidden.get(piece, piece): id_ for piece, id_ in model["vocab"].items()}
        else:
            model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in model["vocab"]]
        for token in spec["added_tokens"]:
            token["content"] = hidden.get(token["content"], token["content"])
        return _parse(self.name, json.dumps(spec))

    @cached_property
    def marked_tokenizer(self) -> Any:
        return Tokenizer.from_str(self.tokenizer.to_str())

    @cached_property
    def markers(self) -> dict[int, str]:
        """The special tokens, by id."""
        added = self.tokenizer.get_added_tokens_decoder()
        return {token_id: token.content for token_id, token in added.items() if token.special}

    @cached_property
    def marker(self) -> re.Pattern[str]:
        """Matches a special token."""
        longest_first = sorted(self.markers.values(), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @cached_property
    def unknown_token(self) -> str | None:
        """Corpora spell it out for rare words."""
        usual = [each for each in self.markers.values() if each.lower() in ("<unk>", "[unk]")]
        return usual[0] if usual else None

    @cached_property
    def templates(self) -> dict[str, str]:
        """By name. Files of their own win over the copies in tokenizer_config.json, as in transformers."""
        files = {name: text for name, file in _TEMPLATE_FILES.items() if (text := self._texts[file])}
        return files or self.templates_in_config

    @property
    def templates_in_config(self) -> dict[str, str]:
        listed = self._settings.get("chat_template") or []
        if isinstance(listed, str):
            return {"default": listed}
        return listed if isinstance(listed, dict) else {item["name"]: item["template"] for item in listed}

    @property
    def chat_template(self) -> str | None:
        return self.templates.get("default")

    @property
    def special_tokens(self) -> dict[str, str]:
        """By role, such as "eos_token": those that transformers shows to a chat template."""
        extra = self._settings.get("extra_special_tokens")
        named = self._settings | (extra if isinstance(extra, dict) else {})
        named |= {} if "added_tokens_decoder" in self._settings else self._token_map
        tokens = {
            role: token.get("content") if isinstance(token, dict) else token
            for role, token in sorted(named.items())
            if role.endswith("_token") or (isinstance(extra, dict) and role in extra)
        }
        return self._spelt(bos_token=self.bos_id, eos_token=self.eos_id) | {
            role: token for role, token in tokens.items() if isinstance(token, str)
        }

    def save(self, folder: Path, **more: object) -> None:
        """Write what `transformers.AutoTokenizer.from_pretrained(folder)` needs."""
        ids = self.tokenizer.token_to_id
        settings: Json = {
            # The generic class takes tokenizer.json as it is; a model's own would rebuild parts of it.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            **{role: token for role, token in self.special_tokens.items() if ids(token) is not None},
            **self._spelt(bos_token=self.bos_id, eos_token=self.eos_id, pad_token=self.pad_id),
            **{key: self._settings[key] for key in _KEPT_SETTINGS if self._settings.get(key)},
            **more,
        }
        if self.templates:
            listed = [{"name": name, "template": text} for name, text in self.templates.items()]
            settings["chat_template"] = self.chat_template if self.templates.keys() == {"default"} else listed
        folder.mkdir(parents=True, exist_ok=True)
        self._with_bos().save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")

    def files(self) -> dict[str, bytes]:
        """A folder of these loads as this same vocabulary. tokenizer.json comes last."""
        return {name: self._texts[name].encode() for name in reversed(FILES)}

    def _json(self, file: str) -> Json:
        try:
            return dict(json.loads(self._texts[file] or "{}"))
        except (ValueError, TypeError) as error:
            raise InputError(f"the {file} of {self.name} is not valid JSON: {error}") from None

    def _spelt(self, **ids: int | None) -> dict[str, str]:
        return {role: self.tokenizer.id_to_token(id_) for role, id_ in ids.items() if id_ is not None}

    def _with_bos(self) -> Any:
        """transformers reads only tokenizer.json, and not the `add_bos_token` beside it."""
        if self.bos_id is None or self._adds_bos:
            return self.tokenizer
        tokenizer = Tokenizer.from_str(self.tokenizer.to_str())
        bos = {"id": "bos", "ids": [self.bos_id], "tokens": [tokenizer.id_to_token(self.bos_id)]}
        first = processors.TemplateProcessing("bos $A", "bos $A bos:1 $B:1", special_tokens=[bos])
        existing = tokenizer.post_processor
        tokenizer.post_processor = first if existing is None else processors.Sequence([existing, first])
        return tokenizer

    def _frame(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer itself puts before and after a text."""
        processor = self.tokenizer.post_processor
        if processor is None:
            return [], []
        framed = self.tokenizer.encode("a")
        added = [index for index, sequence in enumerate(framed.sequence_ids) if sequence is None]
        before = [framed.ids[index] for count, index in enumerate(added) if index == count]
        return before, [framed.ids[index] for index in added[len(before) :]]

    def _id_of(self, role: str) -> int | None:
        token = self._settings.get(role)
        token = token.get("content") if isinstance(token, dict) else token
        return self.tokenizer.token_to_id(token) if isinstance(token, str) else None

    def _find_eos(self, after: list[int]) -> int:
        usual = map(self.tokenizer.token_to_id, _USUAL_END_TOKENS)
        for candidate in (self._id_of("eos_token"), *after[:1], *usual):
            if candidate is not None:
                return int(candidate)
        raise InputError(
            f"the tokenizer {self.name} has no end-of-text token. Add {END_OF_TEXT} to it, or name one as "
            '"eos_token" in a tokenizer_config.json beside it'
        )

    def _mark_special(self, token_id: int) -> None:
        token = self.tokenizer.get_added_tokens_decoder().get(token_id)
        if token is not None and not token.special:
            self.tokenizer.add_special_tokens([AddedToken(token.content, special=True, normalized=False)])


def load_vocabulary(name: str | None) -> Vocabulary:
    """`name` is "bytes" (or None), a tokenizer.json, a folder that holds one, or a hub id."""
    if name in (None, "bytes"):
        return _load_with("bytes", _byte_spec(), lambda _: "")
    path = Path(name).expanduser()
    if path.is_dir() and (path / "tokenizer.json").exists():
        path /= "tokenizer.json"
    if path.is_file():
        return _load_with(name, read_text(path), lambda file: read_text(path.parent / file))
    if path.is_absolute() or name.startswith(".") or name.endswith(".json"):
        raise InputError(f"there is no tokenizer at {name}; name a tokenizer.json, or its folder")
    return _load_with(
        name, read_from_hub(name, "tokenizer.json", required=True), partial(read_from_hub, name)
    )


def fits_pin(current: str, pinned: str) -> bool:
    """Whether a vocabulary's digest is the pinned one. A pin of format 1 may hold only its first part."""
    return current.startswith(pinned)


def _load_with(name: str, spec: str, read: Callable[[str], str]) -> Vocabulary:
    """Each file of a hub repository costs a request, so none is asked for in vain."""
    settings, template = read("tokenizer_config.json"), read(_TEMPLATE_FILES["default"])
    has_template = template or '"chat_template"' in settings
    is_end_in_doubt = '"eos_token"' not in settings and len(re.findall(r'"special":\s*true', spec)) > 1
    token_map = read("special_tokens_map.json") if has_template or is_end_in_doubt or not settings else ""
    return _load(name, spec, settings, token_map, template, template and read(_TEMPLATE_FILES["tool_use"]))


@lru_cache(maxsize=2)
def _load(name: str, *texts: str) -> Vocabulary:
    """Cached by content, since parsing takes a while and a file may change."""
    return Vocabulary(name, dict(zip(FILES, texts, strict=True)))


def _parse(name: str, spec: str) -> Any:
    try:
        tokenizer = Tokenizer.from_str(spec)
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{name} is not a tokenizer.json that `tokenizers` can read: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    if isinstance(tokenizer.model, models.BPE):
        tokenizer.model.dropout = None
    return tokenizer


@lru_cache(maxsize=1)
def _byte_spec() -> str:
    """Byte n has id n, and the end of text has 256."""
    # ByteLevel spells the printable bytes as themselves and the others, in order, as the characters from 256.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(char for char in alphabet if ord(char) > 255)
    spelt = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    tokenizer = Tokenizer(models.BPE({char: byte for byte, char in enumerate(spelt)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END_OF_TEXT])
    return str(tokenizer.to_str())
