import json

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
