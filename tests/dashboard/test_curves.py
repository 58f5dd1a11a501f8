import numpy as np
import pytest

from paceline.dashboard.curves import Curves
from paceline.storage.folder import open_folder
from tests.dashboard.runs import dump, line_of


@pytest.fixture
def path(tmp_path):
    return tmp_path / "metrics.jsonl"


@pytest.fixture
def downsample(tmp_path):
    curves = Curves(open_folder(str(tmp_path)))

    def downsample(first=None, last=None, points=100, unpublished=()):
        curves.refresh(unpublished)
        return curves.downsample(first, last, points)

    return downsample


def test_a_short_run_is_drawn_step_by_step_as_its_file_grows(path, downsample):
    assert downsample()["series"] == {}
    whole = dump([line_of(1, 3.0), line_of(2, 2.0, validation_loss=2.5), line_of(3, 1.0) | {"loss": None}])
    path.write_bytes(whole[:-10])
    assert downsample()["last_step"] == 2
    path.write_bytes(whole)
    series = downsample()["series"]
    assert (list(series["loss"]["step"]), list(series["loss"]["mean"])) == ([1, 2], [3, 2])
    assert {key: list(value) for key, value in series["validation_loss"].items()} == {
        "step": [2],
        "seconds": [0.5],
        **dict.fromkeys(("mean", "low", "high"), [2.5]),  # noqa: RUF024
    }
    assert list(series["throughput"]["mean"]) == [4000, 4000]


def test_a_long_run_is_thinned_without_losing_a_spike_and_zooming_finds_its_step(path, downsample):
    losses = np.linspace(5, 1, 60_000)
    losses[41_233] = 99.0
    lines = [line_of(step, float(loss)) for step, loss in enumerate(losses, 1)]
    path.write_bytes(dump(lines[:25_001]))
    downsample()
    path.write_bytes(dump(lines))

    drawn = downsample(points=100)
    loss, width = drawn["series"]["loss"], drawn["width"]
    assert 90 <= len(loss["step"]) <= 100
    assert loss["mean"] == pytest.approx([losses[at : at + width].mean() for at in range(0, 60_000, width)])
    assert (loss["high"].max(), loss["low"].min()) == (99, 1)
    assert drawn["series"]["throughput"]["mean"] == pytest.approx(4000)
    zoomed = downsample(41_200, 41_299)["series"]["loss"]
    assert (list(zoomed["step"]), list(zoomed["mean"])) == (
        list(range(41_200, 41_300)),
        list(losses[41_199:41_299]),
    )
    assert downsample(70_000, 80_000)["series"] == downsample(9, 3)["series"] == {}


@pytest.mark.parametrize("length", [5, 10, 20])
def test_steps_that_were_rolled_back_are_forgotten(path, downsample, length):
    path.write_bytes(dump(line_of(step, 2.0) for step in range(1, 11)))
    downsample()
    path.write_bytes(dump(line_of(step, 2.0 if step < 4 else 1.0) for step in range(1, length + 1)))
    assert list(downsample()["series"]["loss"]["mean"]) == [2] * 3 + [1] * (length - 3)


def test_damaged_lines_are_passed_over(path, downsample):
    path.write_bytes(dump([line_of(1)]) + b'\0\0{"step\n[1]\n' + dump([line_of(2, note="text"), {"loss": 1}]))
    assert list(downsample()["series"]["loss"]["step"]) == [1, 2]


def test_lines_that_the_store_lacks_are_shown_but_not_kept(path, downsample):
    path.write_bytes(dump(map(line_of, (1, 2))))
    assert list(downsample(unpublished=map(line_of, (2, 3, 4)))["series"]["loss"]["step"]) == [1, 2, 3, 4]
    assert downsample()["last_step"] == 2
