"""`Training` in this process: its gradients, its data, its state, and the mistakes that it names."""

import random
from collections import Counter, deque
from contextlib import suppress
from itertools import islice

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, TensorDataset

import paceline
from paceline import InputError
from tests.system.harness import Results, write_text


class Interrupted(Exception):
    pass


class Noisy(Dataset):
    def __init__(self):
        self.asked = []

    def __len__(self):
        return 23

    def __getitem__(self, index):
        self.asked.append(index)
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(())], dtype=torch.float32)


@pytest.fixture(autouse=True)
def _keep_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def training_of(out, loader=None, model=None, **options):
    torch.manual_seed(0)
    loader = DataLoader(Noisy(), 3, shuffle=True) if loader is None else loader
    return paceline.Training(
        loader, batches_per_step=3, model=nn.Linear(4, 1) if model is None else model, out=out, **options
    )


def batches_of(training, stop_at=None, **length):
    """By step, without the repeats that audits are. It fails at the start of step `stop_at`."""
    found = {}
    with suppress(Interrupted):
        for step in training.steps(**length):
            if step.number == stop_at:
                raise Interrupted
            found[step.number, step.epoch, step.ends_epoch] = list(dict.fromkeys(map(str, step)))
    return found


def test_a_batch_depends_only_on_the_seed_and_its_number_and_a_resume_replays_nothing(tmp_path):
    whole = batches_of(training_of(tmp_path / "whole"), epochs=2)
    assert [(*key, len(each)) for key, each in whole.items()][1:4] == [
        (2, 0, False, 3),
        (3, 0, True, 2),
        (4, 1, False, 3),
    ]
    assert len({batch for each in whole.values() for batch in each}) == 16
    assert whole != batches_of(training_of(tmp_path / "seed", seed=1), epochs=2)
    in_workers = DataLoader(Noisy(), 3, shuffle=True, num_workers=2)
    first = batches_of(training_of(tmp_path / "run", in_workers, checkpoint_every=2), stop_at=6, epochs=2)
    assert Results(tmp_path / "run").summary["state"] == "failed"
    loader = DataLoader(Noisy(), 3, shuffle=True)
    rest = batches_of(training_of(tmp_path / "run", loader), epochs=2)
    assert first | rest == whole
    # The first batch is checked twice, and the first and the last step have an audit each.
    assert len(loader.dataset.asked) <= 4 * 3 + 23 - 9 * (min(rest)[0] - 4)


def test_a_sampler_with_a_generator_of_its_own_is_seeded_too(tmp_path):
    def run(name, seed):
        sampler = RandomSampler(data := Noisy(), generator=torch.Generator().manual_seed(seed))
        return batches_of(training_of(tmp_path / name, DataLoader(data, 3, sampler=sampler)), epochs=2)

    assert run("one", 1) == run("other", 2)


def test_a_paceline_loader_gives_its_own_batches_and_resumes(tmp_path):
    write_text(tmp_path / "text.txt", 60, 0)

    def loader():
        return paceline.Loader(tmp_path / "text.txt", max_length=32, batch_size=8)

    plain = loader()
    expected = [str(batch) for _ in range(2) for batch in plain]
    first = batches_of(training_of(tmp_path / "run", loader(), checkpoint_every=1), stop_at=5, epochs=2)
    rest = batches_of(training_of(tmp_path / "run", loader()), epochs=2)
    assert min(rest)[0] > 1 and sum(ends for _, _, ends in first | rest) == 2
    assert [batch for each in (first | rest).values() for batch in each] == expected


@pytest.mark.parametrize("clears_within", [False, True])
def test_the_gradient_is_the_weighted_mean_and_passes_add_up_until_it_is_cleared(tmp_path, clears_within):
    model, rows = nn.Sequential(nn.Linear(4, 1), nn.Linear(1, 1)), torch.randn(8, 4)
    training = training_of(tmp_path, DataLoader(rows, 3), model)
    (expected,) = torch.autograd.grad(model[0](rows[:6]).square().sum() / 8, model[0].weight)
    for step in training.steps(1):
        for _ in range(2):
            for batch in step:
                if clears_within:
                    model.zero_grad()
                if len(batch) == 3:
                    model[0](batch).square().mean().backward()
                step.log(rows=len(batch))
        torch.testing.assert_close(model[0].weight.grad, expected * (1 if clears_within else 2))
        assert model[1].weight.grad is None and step.means == {"rows": 22 / 8}


@pytest.mark.parametrize("clears_within", [False, True])
def test_an_embeddings_gradient_is_cleared_like_any_other(tmp_path, clears_within):
    with paceline.LocalCluster() as cluster, paceline.ParamClient(cluster.url) as client:
        client.create_sparse_table("rows", dim=1, optimizer="sgd", lr=1, init="zeros").result()
        model = nn.ModuleDict({"rows": paceline.Embedding(client, "rows"), "dense": nn.Linear(1, 1)})
        sparse = paceline.EmbeddingOptimizer(model)
        for step in training_of(tmp_path, DataLoader(torch.full([3], 7)), model, sparse=sparse).steps(1):
            for _ in range(2):
                for keys in step:
                    if clears_within:
                        model.zero_grad()
                    model.rows(keys).sum().backward()
            sparse.step()
        assert model.eval().rows(torch.tensor([7])).item() == pytest.approx(-1 if clears_within else -2)


def test_other_names_for_arrays_and_list_items_get_the_saved_values(tmp_path):
    for length in (2, 3):
        training = training_of(tmp_path)
        counts, nested = training.state["counts"], training.state["nested"] = np.zeros(2), [torch.zeros(())]
        item = nested[0]
        for _ in training.steps(length):
            counts += 1
            item += 1
    assert (counts.tolist(), item) == ([3, 3], 3)


def test_a_compiled_model_is_exported_under_its_own_names(tmp_path):
    model = torch.compile(nn.Linear(4, 1), backend="eager")
    for step in training_of(tmp_path, model=model).steps(2):
        for batch in step:
            model(batch).sum().backward()
        assert model.weight.grad.any()
    assert set(load_file(tmp_path / "model/model.safetensors")) == {"weight", "bias"}


def test_values_of_every_kind_are_kept_with_no_pickle(tmp_path):
    values = {
        1: (2**80, {3}, deque([b"4"], 5)),
        "a": [Counter(b=2), np.float32(0.5), torch.bfloat16, float("inf")],
    }
    training = training_of(tmp_path)
    for _ in training.steps(1):
        training.state.update(values, array=np.eye(2), tensor=torch.arange(3))
    training = training_of(tmp_path)
    assert not list(training.steps(1))
    assert training.state.pop("array").tolist() == [[1, 0], [0, 1]]
    assert training.state.pop("tensor").tolist() == [0, 1, 2]
    assert repr(training.state) == repr(values)


@pytest.mark.parametrize(
    "make",
    [
        lambda each: lr_scheduler.OneCycleLR(each, 0.1, total_steps=9),
        lambda each: lr_scheduler.SequentialLR(
            each, [lr_scheduler.LinearLR(each), lr_scheduler.StepLR(each, 2)], [3]
        ),
        lambda each: torch.optim.swa_utils.SWALR(each, 0.001, 6),
    ],
)
def test_a_scheduler_resumes(tmp_path, make):
    def run(out, stop_at=None):
        torch.manual_seed(0)
        model = nn.Linear(4, 1)
        scheduler = make(optimizer := torch.optim.Adam(model.parameters()))
        training = training_of(out, model=model, optimizer=optimizer, scheduler=scheduler, checkpoint_every=1)
        for step in training.steps(8):
            for batch in step:
                model(batch).square().mean().backward()
            optimizer.step()
            scheduler.step()
            if step.number == stop_at:
                raise Interrupted
        return Results(out)

    with pytest.raises(Interrupted):
        run(tmp_path / "run", stop_at=6)
    run(tmp_path / "run").assert_equals(run(tmp_path / "whole"))


def test_an_evaluation_is_in_eval_mode_and_after_the_loop_it_reaches_the_summary(tmp_path):
    model = nn.Sequential(nn.Linear(4, 1), nn.Dropout().eval())
    training = training_of(tmp_path, model=model)
    list(training.steps(1))
    test = training.evaluate(DataLoader(TensorDataset(torch.arange(5.0)), 2), "test")
    for (numbers,) in test:
        assert not (model.training or torch.is_grad_enabled())
        test.log(mean=numbers.mean())
    assert [each.training for each in model] == [True, False]
    assert test.means == Results(tmp_path).summary["test"] == {"mean": 2.0}


class Stream(IterableDataset):
    def __iter__(self):
        return iter([])


class OwnGenerator(Noisy):
    generator = random.Random(0)

    def __getitem__(self, index):
        return self.generator.random()

    def __iter__(self):
        return iter(self.generator.sample(range(23), 23))


@pytest.mark.parametrize(
    ("loader", "words"),
    [
        (lambda: DataLoader(Stream()), "IterableDataset.*paceline.Loader"),
        (lambda: DataLoader(OwnGenerator()), "another batch under the same seed"),
        (lambda: DataLoader(Noisy(), sampler=OwnGenerator()), "another order under the same seed"),
        (lambda: DataLoader(Noisy(), 24, drop_last=True), "gives no batch"),
        (lambda: [1, 2], "not a list"),
    ],
)
def test_data_that_cannot_be_repeated_is_refused(tmp_path, loader, words):
    with pytest.raises(InputError, match=words):
        list(training_of(tmp_path / "run", loader()).steps(1))
    assert not (tmp_path / "run").exists()


def test_what_a_script_has_forgotten_or_misplaced_is_named(tmp_path):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(InputError, match="a SGD steps the model"):
        for _ in training_of(tmp_path, model=model).steps(1):
            optimizer.step()
    with pytest.raises(InputError, match="belongs after the loop"):
        for step in training_of(tmp_path, model=model, optimizer=optimizer).steps(1):
            for _ in step:
                optimizer.step()
    with pytest.raises(InputError, match="has no setting 'checkpoint_evry'"):
        training_of(tmp_path, checkpoint_evry=3)
    with pytest.raises(InputError, match=r"training\.state/random is a Random"):
        (training := training_of(tmp_path)).state["random"] = random.Random()
        list(training.steps(1))
    lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(InputError, match="scheduler"):
        list(training_of(tmp_path, model=model, optimizer=optimizer).steps(1))


class Sam(torch.optim.Optimizer):
    """It shares its groups with the optimizer within, as the usual one does."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        self.base = torch.optim.Adam(self.param_groups)
        self.param_groups = self.base.param_groups

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.base.param_groups = self.param_groups


@pytest.mark.filterwarnings("ignore:Detected call")
def test_a_resume_keeps_what_the_script_shares_and_takes_a_newly_declared_rate(tmp_path):
    def run(steps, lr=0.01):
        sam = Sam((model := nn.Linear(4, 1)).parameters())
        sam.param_groups[0]["lr"] = lr
        scheduler = lr_scheduler.ExponentialLR(sam, 0.5)
        training = training_of(tmp_path, model=model, sam=sam, base=sam.base, scheduler=scheduler)
        history = training.state.setdefault("history", [])
        for step in training.steps(steps):
            history.append(step.number)
            scheduler.step()
        assert history == training.state["history"] == list(range(1, steps + 1))
        return sam.base.param_groups[0]["lr"]

    assert [run(1), run(2), run(3, lr=0.08)] == pytest.approx([0.005, 0.0025, 0.01])


def test_a_gradient_that_the_script_keeps_stays_as_it_was(tmp_path):
    model, kept = nn.Linear(4, 1), []
    for step in training_of(tmp_path, model=model).steps(1):
        for factor in (1, 2):
            for batch in step:
                (factor * model(batch).mean()).backward()
            kept.append(model.bias.grad)
            model.zero_grad()
    assert [float(each) for each in kept] == pytest.approx([1, 2])


def test_no_optimizer_steps_with_a_gradient_that_is_not_finite(tmp_path):
    optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters())
    loader = DataLoader(torch.tensor([1, 1, 1, 1, torch.nan, 1])[:, None])
    with pytest.raises(paceline.JobError, match=r"step 2.*train.skip_batches=\[4\]"):
        for step in training_of(tmp_path, loader, model, optimizer=optimizer).steps(2):
            for batch in step:
                model(batch).sum().backward()
            optimizer.step()
    assert model.weight.isfinite().all()


class Buckets:
    def __init__(self):
        self.batches = [[each, each + 1] for each in range(0, 22, 2)]

    def __iter__(self):
        random.shuffle(self.batches)
        return iter(self.batches)


def test_a_sampler_may_shuffle_in_place_and_a_loop_may_be_cut_by_islice(tmp_path):
    training = training_of(tmp_path, DataLoader(Noisy(), batch_sampler=Buckets()))
    for step in islice(training.steps(epochs=3), 4):
        training.state.setdefault("rows", set()).update(int(row[0]) for batch in step for row in batch)
    assert training.state["rows"] == set(range(22))
    assert (Results(tmp_path).summary["state"], Results(tmp_path).checkpoints) == ("succeeded", [4])


def test_an_exception_in_another_loop_is_not_taken_for_a_break(tmp_path):
    with pytest.raises(ZeroDivisionError):
        for _ in training_of(tmp_path).steps(3):
            for _ in map((1).__truediv__, [0]):
                pass
    assert Results(tmp_path).summary["state"] == "failed"
