import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.base.errors import InputError
from paceline.checkpoint.folder_lease import FolderLease
from paceline.checkpoint.launch_record import live_launch
from paceline.checkpoint.run_folder import PINS, GenerationClaim, RunFolder
from paceline.checkpoint.store import CheckpointId, Manifest
from paceline.wire.messages.shards import Position


@pytest.fixture
def folder(tmp_path):
    return RunFolder(str(tmp_path))


def commit(folder, step, generation, has_files=True):
    manifest = Manifest(position=Position(step=step), optimizer="sgd", tensors=(), files=())
    if has_files:
        folder.files.write(f"{CheckpointId(step, generation).name}/shard-0.bin", b"")
    folder.checkpoints.commit(CheckpointId(step, generation), manifest)


def test_pruning_keeps_sound_checkpoints_and_spares_later_generations(folder):
    for step, generation in ((10, 1), (20, 1), (30, 1), (30, 2)):
        commit(folder, step, generation)
    folder.checkpoints.mark_damaged(CheckpointId(30, 1), "a flipped bit")
    for unfinished in (CheckpointId(40, 1), CheckpointId(40, 3)):
        folder.files.write(f"{unfinished.name}/shard-0.bin", b"")
    commit(folder, 50, 1, has_files=False)
    assert folder.checkpoints.last_sound_step() == 30
    folder.checkpoints.prune(keep=2, generation=2)
    assert folder.checkpoints.committed() == [(30, 2), (20, 1)]
    assert len(folder.files.names("checkpoints")) == 3


def test_a_newer_format_is_not_taken_for_damage(folder):
    commit(folder, 1, 1)
    name = f"{CheckpointId(1, 1).name}/manifest.json"
    folder.files.write(name, json.dumps(json.loads(folder.files.read(name)) | {"format": 2}).encode())
    with pytest.raises(InputError, match="newer Paceline"):
        folder.checkpoints.open(CheckpointId(1, 1))


def test_one_of_many_claims_a_generation(folder):
    claim = GenerationClaim.of_this_process(job_id="job", redis="here", bus="")
    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(lambda _: folder.generations.claim(1, claim), range(32))) == 1
    assert folder.generations.newest() == 1


def test_what_a_power_cut_leaves_of_a_hold_does_not_keep_a_run_from_resuming(folder):
    for name in (folder.launches.file(1), folder.generations.file(1), PINS):
        folder.files.write(name, bytes(100))
    assert (folder.is_run(), live_launch(folder), folder.live_generation()) == (True, None, None)
    with pytest.raises(InputError, match=r"pins\.json is damaged"):
        folder.read_pins()


def test_a_hold_is_live_again_once_it_is_renewed_after_the_clock_was_set():
    holder = FolderLease.of_this_process()
    before_the_step = holder.model_copy(update={"started": holder.started - 3600})
    assert (before_the_step.is_live(), before_the_step.renew().is_live()) == (False, True)
    stranger = holder.model_copy(update={"pid": os.getppid(), "started": 1.0})
    assert stranger.renew().started == 1.0


def test_a_write_that_fails_leaves_the_old_file(folder, tmp_path):
    folder.files.write("file", b"old")
    with pytest.raises(OSError, match="full"), folder.files.writer("file") as file:
        file.write(b"new")
        raise OSError("full")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}
