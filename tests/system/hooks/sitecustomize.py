"""Python runs this in every process of a job under test. It wraps a few functions in fault points.

    mid_step         a trainer is about to compute a batch
    in_main          the same, in a script's main worker; in_other, in another
    mid_push         a trainer has pushed to the first shard and not to the second
    between_updates  the first shard has been told to apply a step, and the second has not
    mid_checkpoint   a shard has written part of its file
    before_commit    every shard's file is written, and the manifest is not
    recovery         a shard is about to load a checkpoint

An action is a signal's name, "full_disk", or a number of seconds for which to dawdle.
"""

import asyncio
import errno
import json
import os
import signal
import sys
import time
from pathlib import Path

FOLDER = Path(os.environ["FAULTS_FOLDER"])
SERVICE = next(
    (word.removeprefix("paceline_") for word in sys.orig_argv if word.startswith("paceline_")), None
)


def due(point, step):
    schedule = json.loads((FOLDER / "schedule.json").read_text())
    for number, fault in enumerate(schedule):
        if fault["point"] == point and fault["step"] <= step and not (FOLDER / f"fired-{number}").exists():
            return number, fault
    return None


def reach(point, step):
    if not (found := due(point, step)):
        return
    number, fault = found
    if not (pids := victims(fault["victim"])):
        return
    try:
        with (FOLDER / f"fired-{number}").open("x") as marker:
            json.dump(pids, marker)
    except FileExistsError:
        return
    if fault["action"] == "full_disk":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if not isinstance(fault["action"], str):
        time.sleep(fault["action"])
        return
    for pid in pids:
        os.kill(pid, signal.Signals[fault["action"]])


def victims(service):
    """This process if it is of that service, or else the oldest sibling that is neither frozen nor dying.

    A process that stands by for a shard is passed over, since only a slow run has one.
    """
    import psutil

    if service in (None, SERVICE):
        return [os.getpid()]
    found = []
    for sibling in sorted(psutil.Process().parent().children(), key=psutil.Process.create_time):
        try:
            command = " ".join(sibling.cmdline())
            is_well = sibling.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
            if " paceline_params" in command and stands_by(sibling):
                continue
        except (psutil.NoSuchProcess, psutil.AccessDenied):  # The files of a dying process are root's.
            continue
        kind = "redis" if "-server" in command else command.partition(" paceline_")[2].partition(" ")[0]
        if kind and is_well and service in (kind, "all") and sibling.pid != os.getpid():
            found.append(sibling.pid)
    return [*found, os.getpid()] if service == "all" else found[:1]


def stands_by(process):
    """On its release, its output goes to a shard's log."""
    return any(each.fd == 1 and each.path.endswith("params-standby.log") for each in process.open_files())


def is_held(step):
    hold = FOLDER / "hold"
    return hold.exists() and step >= (json.loads(hold.read_text()) or step + 1)


def wrap(owner, name):
    def install(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments: wrapper(original, *arguments))

    return install


def hook_trainer():
    from paceline.client.training.gradients import Gradients
    from paceline.client.training.peers import Peers
    from paceline.collective.ordered_fold import OrderedFold
    from paceline.model.replica import Replica
    from paceline.service import spans
    from paceline_trainer.modes.allreduce.replicated import ReplicatedRank
    from paceline_trainer.script.elastic_peers import ElasticPeers
    from paceline_trainer.shard_client import ShardClient

    @wrap(Replica, "begin")
    def begin(original, replica, task, *rest):
        if task.kind == "train":
            while is_held(task.step + 1):
                time.sleep(0.02)
            with (FOLDER / "computed").open("a") as log:
                log.write(f"{os.getpid()} {task.step + 1}\n")
            reach("mid_step", task.step + 1)
        return original(replica, task, *rest)

    @wrap(Gradients, "begin_batch")
    def begin_batch(original, gradients):
        step = gradients._state.position.step + 1
        while is_held(step):
            time.sleep(0.02)
        with (FOLDER / "computed").open("a") as log:
            log.write(f"{os.getpid()} {step}\n")
        reach("in_main" if Peers.launched.is_main else "in_other", step)
        reach("mid_step", step)
        return original(gradients)

    @wrap(ElasticPeers, "commit")
    def commit(original, peers):
        reach("before_exchange_commit", peers.position.step)
        return original(peers)

    @wrap(OrderedFold, "finish")
    def finish(original, fold):
        reach("mid_collective", spans.current_step() or 0)
        return original(fold)

    @wrap(ReplicatedRank, "apply")
    def apply(original, rank, order):
        reach("before_apply", order.position.step)
        return original(rank, order)

    @wrap(ReplicatedRank, "_by_tensor")
    def by_tensor(original, rank):
        for count, slots in enumerate(original(rank)):
            if count == 2:
                reach("mid_copy", rank.position.step)
            yield slots

    @wrap(ShardClient, "push")
    async def push(original, shards, message, rows):
        if due("mid_push", message.step + 1):
            await shards._links[0].push(*next(shards._cut(message, rows)))
            reach("mid_push", message.step + 1)
        await original(shards, message, rows)


def hook_params():
    from paceline.checkpoint import saver
    from paceline_params.job.shard_thread import ShardThread

    @wrap(saver, "write_shard_file")
    def write(original, folder, name, state):
        def interrupted():
            yield from state[:2]
            reach("mid_checkpoint", int(folder.rpartition("step-")[2][:8]))
            yield from state[2:]

        return original(folder, name, interrupted() if "step-" in Path(folder).name else state)

    @wrap(ShardThread, "load")
    def load(original, worker, order):
        if order.stored:
            reach("recovery", order.position.step)
        return original(worker, order)


def hook_coordinator():
    from paceline.checkpoint.store import CheckpointStore
    from paceline.wire.messages.shards import Apply
    from paceline_coordinator.training_loop import TrainingLoop

    @wrap(TrainingLoop, "_perform")
    async def perform(original, training, actions, feed):
        applies = [action for action in actions if isinstance(getattr(action, "message", None), Apply)]
        if len(applies) > 1 and due("between_updates", step := applies[0].message.position.step):
            await original(training, applies[:1], feed)
            await asyncio.sleep(0.1)
            reach("between_updates", step)
        await original(training, actions, feed)

    @wrap(CheckpointStore, "commit")
    def commit(original, store, checkpoint, manifest):
        reach("before_commit", checkpoint.step)
        return original(store, checkpoint, manifest)


if hook := {"trainer": hook_trainer, "params": hook_params, "coordinator": hook_coordinator}.get(SERVICE):
    hook()
