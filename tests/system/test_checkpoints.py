"""Resuming, damage, full disks, object stores, and one run from another."""

import os
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from paceline.checkpoint.shard_file import CheckpointReader, DamagedCheckpoint, Values, write_shard_file
from paceline.dashboard.curves import Curves
from paceline.storage.folder import open_folder
from paceline.wire.messages.model import Stored
from tests.dashboard.runs import line_of
from tests.system.harness import Results, Run, paceline, write_job, write_text


def same_weights(folder, reference):
    return Results(folder / "run").summary["weights_sha256"] == reference.summary["weights_sha256"]


def test_raising_steps_continues_a_run_which_a_new_file_does_not_disturb(half, reference):
    assert "finished already" in paceline("run", half / "job.toml", "train.steps=30")
    write_text(half / "train-3.txt", 50, 3)
    os.utime(half / "train-0.txt")
    assert "resuming from the checkpoint of step 30" in paceline(
        "run", half / "job.toml", "replicas.params=3"
    )
    assert same_weights(half, reference)


def test_changes_that_would_alter_the_result_are_refused(half):
    job, before = half / "job.toml", Results(half / "run").summary
    said = paceline(
        "run", job, "optimizer.lr=0.5", "data.batch_size=2", "train.threads=2", "seed=1", status=2
    )
    for change in (
        "optimizer.lr: 0.01 -> 0.5",
        "data.batch_size: 4 -> 2",
        "train.threads: 1 -> 2",
        "seed: 7 -> 1",
    ):
        assert change in said
    assert "already at step 30" in paceline("run", job, "train.steps=20", status=2)
    write_text(half / "train-1.txt", 120, 1234)
    assert "train-1.txt" in paceline("run", job, status=2)
    with (half / "recipes.py").open("a") as recipe:
        recipe.write("torch.manual_seed(1)\n")
    assert "recipes.py has changed" in paceline("run", job, status=2)
    assert Results(half / "run").summary == before


def test_damaged_checkpoints_are_named_and_the_one_before_is_used(half, reference):
    (newest,) = half.glob("run/checkpoints/step-00000030-*/shard-1.bin")
    data = bytearray(newest.read_bytes())
    data[len(data) // 2] ^= 1
    newest.write_bytes(data)
    (manifest,) = half.glob("run/checkpoints/step-00000020-*/manifest.json")
    manifest.write_text(manifest.read_text().replace('"batches": 60', '"batches": 61'))

    said = paceline("run", half / "job.toml")
    assert f"{newest} does not match its checksum" in said
    assert f"{manifest} does not match its checksum" in said
    assert "resuming from the checkpoint of step 10" in said
    Results(half / "run").assert_equals(reference)


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_over(half):
    for file in half.glob("run/checkpoints/*/shard-0.bin"):
        file.unlink()
    assert "every checkpoint" in paceline("run", half / "job.toml", status=1)
    assert len(Results(half / "run").metrics) == 30


def test_a_full_disk_leaves_the_previous_checkpoint_whole(job, faults, reference):
    faults.at("mid_checkpoint", 10, "full_disk")
    faults.at("before_commit", 15, "full_disk")
    faults.at("mid_checkpoint", 20, "full_disk")
    with Run(job, "train.checkpoint_every=5", env=faults.env) as run:
        run.finish(1)
    assert len(faults.fired()) == 3
    assert run.output.count("No space left on device") == 3
    assert len(run.folder.files.names("checkpoints")) == 1
    assert "resuming from the checkpoint of step 5" in paceline("run", job)
    run.assert_equals(reference)


def test_a_stop_writes_anew_the_checkpoint_that_has_just_failed(job, faults):
    faults.at("before_commit", 10, "full_disk")
    faults.hold(11)
    with Run(job, env=faults.env) as run:
        run.until(lambda: "No space left" in run.output, "the failure")
        assert paceline("stop", run.out) == "stopped at step 10\n"
    audit = [sys.executable, "-m", "paceline_coordinator", "checkpoints", run.out]
    assert "step-00000010-gen-2  sound" in subprocess.check_output(audit, text=True)


def test_training_goes_on_while_a_checkpoint_is_written(job, faults):
    faults.at("mid_checkpoint", 10, 3600)
    with Run(job, env=faults.env) as run:
        run.until_step(20)
        assert (len(faults.fired()), run.checkpoints) == (1, [])


def test_init_from_starts_with_the_weights_and_the_optimizer_state(reference, tmp_path):
    job = write_job(tmp_path, steps=2, data={"path": "train-1.txt"}, train={"init_from": reference.out})
    paceline("run", job, "replicas.params=2", "optimizer.lr=1e-9")
    run = Results(tmp_path / "run")
    ours, theirs = (load_file(f"{each.out}/model/model.safetensors") for each in (run, reference))
    torch.testing.assert_close(ours["mix.weight"], theirs["mix.weight"])
    assert ([line["step"] for line in run.metrics], run.checkpoints) == ([1, 2], [2, 0])
    _, stored = run.folder.checkpoints.open(run.folder.checkpoints.committed()[0])
    count = next(CheckpointReader(stored).read("mix.weight", 0, 1, "step"))
    assert count.data.cast("f")[0] == 42

    said = paceline("run", job, "out=other", "model.width=5", status=2)
    assert "mix.weight: float32[131, 37] there, float32[131, 5] here" in said


def test_a_file_on_s3_that_ends_too_soon_is_no_outage(bucket):
    folder = open_folder(bucket)
    file = write_shard_file(
        bucket, "shard", [Values(name, "value", "uint8", 0, memoryview(b"12")) for name in "ab"]
    )
    folder.write("shard", b"12")
    with pytest.raises(DamagedCheckpoint, match="does not match its checksum"):
        list(CheckpointReader(Stored(folder=bucket, files=(file,))).read("b", 0, 2))
    folder.write("metrics.jsonl", b"")
    (curves := Curves(folder)).refresh([line_of(1)])
    assert curves.downsample(None, None, 10)["last_step"] == 1


def test_a_run_folder_on_s3(job, faults, reference, bucket):
    faults.at("mid_step", 6, "SIGKILL", "coordinator")
    faults.at("mid_checkpoint", 20, "SIGKILL", "params")
    faults.hold(35)
    with Run(job, "train.keep_checkpoints=2", out=f"{bucket}/tiny", env=faults.env) as run:
        faults.play(run)
        run.until_step(34)
        assert "already running" in paceline("run", job, f"out={run.out}", status=2)
        run.process.send_signal(signal.SIGINT)
        run.finish(130)
    paceline("run", job, f"out={run.out}", "train.keep_checkpoints=2")
    run.assert_equals(reference)
    assert (run.checkpoints, len(run.folder.files.names("checkpoints"))) == ([40, 34], 2)
    assert "going on from step 5," in paceline("logs", run.out)
    assert not (job.parent / "run").exists()


def test_a_run_on_s3_resumes_from_its_own_job_file(job, reference, bucket):
    out = f"{bucket}/tiny"
    assert "a run whose training has begun" in paceline("run", f"{out}/job.toml", status=2)
    assert "only a run folder's job.toml" in paceline("run", f"{out}/other.toml", status=2)
    with Run(job, "train.steps=20", out=out) as run:
        run.finish()
    assert f'out = "{out}"' in paceline("run", f"{out}/job.toml", "train.steps=40", "--dry-run")
    assert "resuming from the checkpoint of step 20" in paceline("run", f"{out}/job.toml", "train.steps=40")
    run.assert_equals(reference)
    assert "finished" in paceline("run", f"{out}/job.toml", "--detach")


def test_a_claim_on_s3_is_kept_although_its_put_is_repeated(bucket, monkeypatch):
    folder = open_folder(bucket)

    def put_twice(*arguments, put=folder._filesystem.pipe_file, **options):
        put(*arguments, **options)  # Its answer is lost.
        put(*arguments, **options)

    monkeypatch.setattr(folder._filesystem, "pipe_file", put_twice)
    assert (folder.create("claim", b"mine"), folder.create("claim", b"another's")) == (True, False)
