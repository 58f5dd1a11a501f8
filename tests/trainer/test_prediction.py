"""`predict` reads a file as its job did, with or without the labels."""

import pytest
import torch

from paceline import Loader
from paceline.config.job import Job
from paceline_trainer.tools.predict import _settings_for

CRITEO = "\t".join(["7"] * 13 + ["ab"] * 25 + [""])


@pytest.mark.parametrize(
    ("settings", "labelled", "unlabelled"),
    [
        ({"file_type": "libsvm", "positive": [1]}, "-1 1:0.5 3:1", "1:0.5 3:1"),
        ({"file_type": "criteo"}, f"1\t{CRITEO}", CRITEO),
        ({"file_type": "csv", "label": "y", "numeric": ["a", "b"]}, "a,y,b\n1,0,2", "b,a\n2,1"),
    ],
)
def test_the_label_may_be_absent(tmp_path, settings, labelled, unlabelled):
    data = {"kind": "table", "path": "elsewhere", **settings}
    job, batches = (
        Job.parse({"out": "run", "data": data, "model": {"recipe": "ctr"}, "train": {"steps": 1}}),
        [],
    )
    for name, text in {"with": labelled, "without": unlabelled}.items():
        (tmp_path / name).write_text(text + "\n")
        batches += Loader(**_settings_for(job, str(tmp_path / name)).model_dump(exclude_unset=True))
    first, second = batches
    assert first["numeric"].numel() + first["bag_keys"].numel() >= 2
    torch.testing.assert_close(first, second)
