"""Writes a sample of every stored format: `python -m tests.formats.write tests/formats/v2`.

Run it once, when a format gets a new version. Never write over an older sample: it stands for users' files.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from paceline import Loader, LocalCluster, ParamClient
from paceline.checkpoint.launch_record import Launch
from paceline.checkpoint.run_folder import RunFolder
from paceline.checkpoint.submission_record import Submission
from paceline.config.launch import LaunchConfig
from tests.system.harness import paceline

HOME = "/home/example"
"""Where the samples say that they lie."""
KEYS = torch.tensor([0, 7, 2**62, -1])
JOB = """
out = "run"

[data]
kind = "table"
path = "clicks.csv"
label = "clicked"
categorical = ["user", "item"]
batch_size = 4

[model]
recipe = "ctr"
hidden = [4]

[tables.features]
dim = 3

[train]
steps = 3
batches_per_step = 2
threads = 1
device = "cpu"

[replicas]
trainer = 1
params = 2
"""


def write_run(folder):
    """`run` stands at step 3, and `expected` has what came of going on to step 6."""
    rows = (f"{int(number % 3 == 0)},u{number % 4},i{number % 3}\n" for number in range(48))
    (folder / "clicks.csv").write_text("clicked,user,item\n" + "".join(rows))
    (folder / "job.toml").write_text(JOB)
    paceline("run", folder / "job.toml")
    paceline("run", folder / "job.toml", "train.steps=6", "out=longer")
    shutil.move(folder / "longer/model", folder / "expected")
    for name in ("longer", "run/logs", "run/launches", "run/submissions"):
        shutil.rmtree(folder / name, ignore_errors=True)
    generation = folder / "run/generations/000001.json"
    elsewhere = {"host": "example", "redis": "redis.example:6379", "started": 0, "renewed": 0}
    generation.write_text(json.dumps(json.loads(generation.read_text()) | elsewhere, indent=1))


def write_holds(folder):
    """What `run` leaves of a job that Slurm has had. Every later `run` and `status` reads both first."""
    holder = {"host": "example", "pid": 1, "started": 0, "renewed": 0}
    ended = {"is_submitting": False, "id": "42", "ending": "stopped", "exit_status": 143, "is_released": True}
    config = LaunchConfig.parse({"slurm": {"nodes": 2}, "trainer": {"gpus": 1}})
    submission = Submission(**holder, **ended, number=1, on="slurm", name="job", config=config, files=HOME)
    launch = Launch(**holder, state="stopped", job_id="job", private_folder=HOME, batches_per_step=2, step=3)
    submission.claim(run := RunFolder(str(folder / "run")))
    run.launches.claim(1, launch)


def write_loader_state(folder):
    with Loader.from_job(folder / "job.toml") as loader:
        for _ in range(5):
            loader.get_batch()
        state, following = loader.state_dict(), [as_lists(loader.get_batch()) for _ in range(10)]
    (folder / "loader.json").write_text(json.dumps({"state": state, "following": following}))


def as_lists(batch):
    return {name: values.tolist() for name, values in batch.items()}


def write_tables(folder):
    """`before` is what the checkpoint and the base hold, and `after` is one push later, as the delta is."""
    with LocalCluster(params=2) as cluster, ParamClient(cluster.url) as client:
        client.create_sparse_table("items", dim=2, optimizer="adam", lr=0.1).result()
        client.create_dense_table("bias", 3, optimizer="adam", lr=0.1).result()
        before = push_and_pull(client, 1.0)
        for mode in ("checkpoint", "base"):
            client.save(str(folder / "tables" / mode), mode=mode).result()
        after = push_and_pull(client, -0.5)
        client.save(str(folder / "tables/delta"), mode="delta").result()
    (folder / "tables/values.json").write_text(json.dumps({"before": before, "after": after}))


def push_and_pull(client, gradient):
    client.push_sparse_gradient("items", KEYS, torch.full((len(KEYS), 2), gradient))
    client.push_dense_gradient("bias", torch.full((3,), gradient))
    return pull(client)


def pull(client):
    pulls = client.pull_sparse("items", KEYS, training=False), client.pull_dense("bias")
    return torch.cat([each.result().flatten() for each in pulls]).tolist()


def relocate(folder, old, new):
    for file in [*folder.rglob("*.json"), *folder.rglob("*.toml")]:
        file.write_text(file.read_text().replace(str(old), str(new)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for write in (write_run, write_holds, write_loader_state, write_tables):
            write(Path(scratch))
        relocate(Path(scratch), scratch, HOME)
        shutil.copytree(scratch, sys.argv[1])
