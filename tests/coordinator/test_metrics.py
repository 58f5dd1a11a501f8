import json

import pytest

from paceline.checkpoint.metrics_log import MetricsLog
from paceline.storage.folder import open_folder


def steps_in(path):
    return [json.loads(line)["step"] for line in (path / "metrics.jsonl").read_text().splitlines()]


def test_a_successor_cuts_back_fills_in_and_shuts_out_its_predecessor(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2}\n{"ste')
    old = MetricsLog(open_folder(str(tmp_path)), 4, [{"step": step} for step in range(2, 7)])
    assert steps_in(tmp_path) == [1, 2, 3, 4]

    new = MetricsLog(open_folder(str(tmp_path)), 2, [])
    old.append({"step": 5})
    new.append({"step": 3})
    assert steps_in(tmp_path) == [1, 2, 3]

    old.publish()
    new.publish()
    new.append({"step": 4})
    assert steps_in(tmp_path) == [1, 2, 3, 4]


@pytest.mark.parametrize("step", [0, 1023, 1024, 1025, 2048, 2500])
@pytest.mark.parametrize("damage", ["none", "no last newline", "a cut line", "a hole"])
def test_a_long_file_is_cut_back_as_a_short_one_is(tmp_path, step, damage):
    text = "".join(f'{{"step": {each}}}\n' for each in range(1, 2049))
    damaged = {
        "none": text,
        "no last newline": text[:-1],
        "a cut line": text[:-4],
        "a hole": text[:20_000] + "\0" * 512 + text[20_512:],
    }
    (tmp_path / "metrics.jsonl").write_text(damaged[damage])
    metrics = MetricsLog(open_folder(str(tmp_path)), step, [{"step": each} for each in range(1100, 3000)])
    metrics.append({"step": step + 1})
    assert steps_in(tmp_path) == list(range(1, step + 2))
