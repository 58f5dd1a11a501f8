"""The job that the simulation trains: one tensor, and batches that hold only their number."""

from paceline.checkpoint.run_folder import Pins
from paceline.config.job import Job
from paceline.config.optimizer import OptimizerConfig
from paceline.config.tensor_spec import TensorSpec
from paceline.config.train import TrainConfig
from paceline.data.feed.batch_info import BatchInfo
from paceline.wire.messages.data import BatchRef, RowRange
from paceline.wire.messages.model import Described, ModelIdentity
from paceline_coordinator.protocol.pinned_run import PinnedRun

SIZE = 9000
TENSORS = (TensorSpec(name="w", dtype="float32", shape=(SIZE,), optimizer={"lr": 0.1, "momentum": 0.9}),)
TRAIN = TrainConfig(
    steps=8, batches_per_step=3, checkpoint_every=3, validate_every=4, max_staleness=3, local_steps=3
)
OPTIMIZER = OptimizerConfig(name="sgd", clip_norm=20.0, warmup_steps=3)
ROW = RowRange(chunk=0, start=0, stop=1, piece_rows=1)
IDENTITY = ModelIdentity(settings="", sources={}, tensors="")


def batch_info(number):
    return BatchInfo(BatchRef(feed=f"feed:{number}", ranges=(ROW,)), 0, 1, {"next": number + 1}, 0, {})


def pinned_run(mode, trainers, copies, parallel="ddp"):
    is_counting = mode != "sync"
    optimizer = OptimizerConfig(name="sgd") if is_counting else OPTIMIZER
    tensors = (TENSORS[0].model_copy(update={"optimizer": {"lr": 1.0}}),) if is_counting else TENSORS
    train = TRAIN.model_dump(exclude_none=True) | {"mode": mode, "parallel": parallel}
    sections = {
        "data": {"path": "a"},
        "model": {"recipe": "lm"},
        "replicas": {"trainer": trainers, "copies": copies},
    }
    job = Job.parse({"out": "run", "transport": "bus", "train": train, **sections})
    model = Described(
        identity=IDENTITY, tensors=tensors, tables=(), default_optimizer={}, frozen="", previews=False
    )
    return PinnedRun(job, optimizer, Pins(listings={}, model=model), tensors, "sgd")
