"""Mixes of sources whose records differ in length a hundredfold."""

from itertools import islice

import pytest
import torch

from paceline import InputError, Loader


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "long.txt").write_text("\n\n".join("a" * (900 + number) for number in range(12)))
    (tmp_path / "short.txt").write_text("\n\n".join("b" * (3 + number % 9) for number in range(700)))
    mix = [{"name": name, "path": str(tmp_path / f"{name}.txt"), "weight": 1} for name in ("long", "short")]
    return {"mix": mix, "max_length": 32, "batch_size": 4, "buffer_size": 8}


def take(loader, count):
    return [loader.get_batch()["input_ids"] for _ in range(count)]


def long_share(batches):
    """A row holds one source, with its end tokens."""
    rows = [row for batch in batches for row in (batch["input_ids"] * batch["attention_mask"])]
    sizes = [(int(row.count_nonzero()), ord("b") not in row) for row in rows]
    return sum(size for size, is_long in sizes if is_long) / sum(size for size, _ in sizes)


def test_a_mix_by_records_reports_its_tokens_and_passes(settings):
    loader = Loader(**settings)
    list(loader)
    report = loader.report()
    assert report["mix_shares"]["long"] == pytest.approx(0.5, abs=0.01)
    assert report["token_shares"]["long"] > 0.99
    assert report["passes"] == pytest.approx({"long": 58, "short": 1}, rel=0.02)


@pytest.mark.parametrize("packing", ["best_fit", "concat", "pad"])
def test_shares_of_tokens_follow_the_weights(settings, packing):
    settings["mix"][0]["weight"] = 3
    loader = Loader(**settings, mix_by="tokens", packing=packing)
    share = long_share([loader.get_batch() for _ in range(200)])
    assert share == pytest.approx(0.75, abs=0.005)
    assert loader.report()["token_shares"]["long"] == pytest.approx(share, abs=0.002)


def test_weights_change_at_their_steps(settings):
    loader = Loader(**settings, mix_by="tokens", weights_from_step={11: [0, 1], 16: [1, 0]})
    batches = [loader.get_batch() for _ in range(20)]
    shares = [long_share(batches[start:stop]) for start, stop in ((0, 10), (10, 15), (15, 20))]
    assert shares == [pytest.approx(0.5, abs=0.03), 0, 1]


def test_it_resumes_at_every_position_and_is_the_same_for_ranks_and_workers(settings):
    settings |= {"mix_by": "tokens", "batch_size": 64, "weights_from_step": {7: [1, 9]}}
    loader, states, whole = Loader(**settings), [], []
    while loader.epoch < 1 or len(whole) < 24:
        states.append(loader.state_dict())
        whole += take(loader, 1)
    for at, state in enumerate(states[:-3]):
        (resumed := Loader(**settings)).load_state_dict(state)
        assert all(map(torch.equal, take(resumed, 3), whole[at:])), at
    with Loader(**settings, workers=2) as parallel:
        assert all(map(torch.equal, take(parallel, len(whole)), whole))
    second = Loader(**settings | {"weights_from_step": {4: [1, 9]}}, shard_rank=1, num_shards=2)
    assert all(map(torch.equal, take(second, 10), islice(whole, 1, None, 2)))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"weights_from_step": {5: [1, 2]}}, 'need mix_by = "tokens"'),
        ({"mix_by": "tokens", "weights_from_step": {5: [1]}}, "a weight for each entry"),
        ({"mix_by": "tokens", "weights_from_step": {"late": [1, 1]}}, "the number of a step"),
    ],
)
def test_mistakes(settings, more, message):
    with pytest.raises(InputError, match=message):
        Loader(**settings, **more)
