"""A position from under the first rules of reading goes on as it began, or is refused with the reason."""

import json

import pytest

from paceline import Loader
from paceline.base.errors import InputError
from paceline.client.loader.state import pack_state
from paceline.data.listing.list_files import list_files
from paceline.data.listing.reading_rules import under_first_rules
from paceline.data.text.vocabulary import load_vocabulary
from tests.data.chat_templates import FAMILIES
from tests.data.samples import plain, write

TALK = [{"role": "user", "content": "Far?"}, {"role": "assistant", "content": "No."}]


def restored(path, **keys):
    loader = Loader(path, **keys)
    listing = under_first_rules(list_files(loader.config, "train"))
    state = pack_state(loader.config, 0, listing, loader.state_dict()["cursor"])
    del state["rules"]
    loader.load_state_dict(state)
    return loader


def test_a_table_is_read_as_it_was_from_state_to_state(tmp_path):
    keys = {"kind": "table", "label": "y", "numeric": "x", "batch_size": 99}
    path = write(tmp_path / "a.csv", b"y,x\n1,?\n" + b"0,2\n" * 9)
    later = Loader(path, **keys)
    assert len(later.get_batch()["labels"]) == 10
    later.load_state_dict(restored(path, **keys).state_dict())
    assert len(later.get_batch()["labels"]) == 9


@pytest.mark.parametrize(
    ("record", "family", "reason"),
    [
        ({"m": TALK * 2}, "chatml", None),
        ({"m": TALK * 2}, "thinking in the last turns", "other labels"),
        ({"m": TALK, "system": "Be brief."}, "chatml", "left out columns"),
        ({"m": [TALK[0], TALK[1] | {"weight": 0}, *TALK]}, "chatml", "every role, mark"),
        ({"q": "Far?", "a": "No."}, "chatml", "pairs did not go through"),
        ({"q": "Far?", "a": "No."}, None, None),
        ({"q": "Far?", "a": 4}, None, "hold numbers"),
    ],
)
def test_conversations_go_on_only_if_they_give_the_same_rows(tmp_path, record, family, reason):
    load_vocabulary("bytes").save(tmp_path / "tokenizer")
    write(tmp_path / "tokenizer/chat_template.jinja", FAMILIES.get(family, "").encode())
    path = write(tmp_path / "a.jsonl", json.dumps(record).encode())
    keys = {"messages_column": "m"} if "m" in record else {"prompt_column": "q", "completion_column": "a"}
    keys["tokenizer"] = tmp_path / "tokenizer"
    if reason:
        with pytest.raises(InputError, match=f"earlier Paceline.*{reason}"):
            restored(path, **keys)
    else:
        assert plain(restored(path, **keys).get_batch()) == plain(Loader(path, **keys).get_batch())
