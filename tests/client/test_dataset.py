import gzip
import json
import pickle
import random

import pytest
from torch.utils.data import DataLoader

from paceline import Dataset, InputError, Loader
from paceline.data import random_access
from paceline.data.text.vocabulary import load_vocabulary
from tests.data import user_sources
from tests.data.chat_templates import each, prompting
from tests.data.image import samples as images
from tests.data.samples import as_csv, as_json, as_jsonl, as_parquet, as_text, documents, plain, write
from tests.data.table import samples as tables

TEXTS = documents(150)
ROWS = tables.table(150)
CHAT_TEMPLATE = each("{{ m.role }}: {{ m.content }}<eos>") + prompting("assistant: ")
TEXT = {"max_length": 60, "packing": "pad"}
FILES = {
    "a.txt": (as_text(TEXTS), TEXT),
    "a.jsonl": (b"bad\n" + as_jsonl(TEXTS), TEXT | {"validation": 0.2}),
    "a.csv": (as_csv(TEXTS), TEXT | {"max_samples": 111}),
    "a.parquet": (as_parquet(TEXTS), TEXT),
    "table.csv": (tables.as_csv(ROWS) + b"1,2\n", tables.KEYS),
    "table.parquet": (tables.as_parquet(ROWS), tables.KEYS),
    "table.svm": (tables.as_libsvm(ROWS), {"kind": "table"}),
}


def make_source(name, folder):
    still = images.KEYS | {"crop": "center", "flip": False}
    if name == "folder":
        images.write_folders(folder, a=20, b=20)
        write(folder / "a" / "5a.jpg", b"")
        return still | {"path": folder}
    if name == "lsun":
        images.write_database(folder / "a_train_lmdb", range(40))
        return still | {"path": folder}
    if name == "own":
        return TEXT | {"path": f"{user_sources.__file__}:Squares", "source_options": {"bad": 7}}
    if name == "chats":
        load_vocabulary("bytes").save(tokenizer := folder / "tokenizer")
        write(tokenizer / "chat_template.jinja", CHAT_TEMPLATE.encode())
        chats = [
            [{"role": "user", "content": "Far?"}, {"role": "assistant", "content": f"{n} km"}]
            for n in range(40)
        ]
        path = write(folder / "a.jsonl", "\n".join(json.dumps({"messages": chat}) for chat in chats).encode())
        return TEXT | {"path": path, "messages_column": "messages", "tokenizer": str(tokenizer)}
    data, keys = FILES[name]
    return keys | {"path": write(folder / name, data)}


@pytest.mark.parametrize("name", [*FILES, "folder", "lsun", "own", "chats"])
def test_a_plain_data_loader_gives_the_batches_of_loader(tmp_path, monkeypatch, name):
    monkeypatch.setattr(random_access, "_BYTES_KEPT", 0)
    monkeypatch.setattr(random_access, "_PAGE_BYTES", 500)
    keys = make_source(name, tmp_path)
    dataset, loader = Dataset(**keys), Loader(**keys, shuffle=False, batch_size=7)
    assert list(map(plain, DataLoader(dataset, batch_size=7))) == list(map(plain, loader))
    assert len(dataset) == loader.size()
    assert dataset.report() == {key: value for key, value in loader.report().items() if "cut_" not in key}
    items = [plain(item) for item in dataset]
    for index in random.Random(0).sample(range(-len(items), len(items)), 30):
        assert plain(dataset[index]) == items[index]


@pytest.mark.parametrize("name", ["table.csv", "lsun"])
def test_it_works_in_a_data_loaders_workers(tmp_path, name):
    dataset = Dataset(**make_source(name, tmp_path))
    expected = list(map(plain, DataLoader(dataset, batch_size=7)))
    assert list(map(plain, DataLoader(dataset, batch_size=7, num_workers=2))) == expected


@pytest.mark.parametrize("name", [*FILES, "folder", "lsun", "own", "chats"])
def test_a_used_dataset_or_loader_can_be_sent_to_workers_that_are_not_forked(tmp_path, name):
    keys = make_source(name, tmp_path)
    for source in (Dataset(**keys), Loader(**keys, shuffle=False)):
        expected = list(map(plain, source))
        assert list(map(plain, pickle.loads(pickle.dumps(source)))) == expected


def test_crops_follow_the_seed_and_the_epoch(tmp_path):
    images.write_folders(tmp_path, a=1)
    dataset = Dataset(tmp_path, **images.KEYS)
    first = plain(dataset[0])
    assert plain(dataset[0]) == first != plain(Dataset(tmp_path, seed=1, **images.KEYS)[0])
    dataset.set_epoch(1)
    assert plain(dataset[0]) != first


@pytest.mark.parametrize(
    ("name", "data", "keys", "message"),
    [
        ("a.jsonl.gz", gzip.compress(as_jsonl(TEXTS)), {}, "can only be read from its start"),
        ("a.json", as_json(TEXTS), {}, "can only be read from its start"),
        ("a.txt", b"a", {"batch_size": 2}, "takes no batch_size"),
        ("a.txt", b"a", {"packing": "concat"}, "takes no packing"),
        ("a.jsonl", as_jsonl(TEXTS[:2]) + b"bad\n", {"on_bad_record": "stop"}, r"a\.jsonl, line"),
        ("a.jsonl", as_jsonl(TEXTS[:2]) + b"bad\n" * 3, {}, "most of the train records are bad"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_names_its_cause(tmp_path, name, data, keys, message):
    with pytest.raises(InputError, match=message):
        Dataset(write(tmp_path / name, data), **keys)


def test_a_picture_that_fails_in_decoding_raises_with_its_name(tmp_path):
    write(tmp_path / "late.jpg", images.undecodable())
    with pytest.raises(InputError, match=r"record 0 gives no row: late\.jpg"):
        Dataset(tmp_path, **images.KEYS)[0]
