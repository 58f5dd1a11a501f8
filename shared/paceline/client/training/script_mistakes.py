"""Notices what a script must not do, or has forgotten, before that changes its result."""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_stack

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from paceline.base.errors import InputError, JobError
from paceline.client.training.script_state import ScriptState

LOOP_LEFT_EARLY = (
    "the loop over a step's batches, or an evaluation's, has not run to its end, and the other workers wait "
    "for its result. Use `continue` to skip a batch, and `break` only in the loop over the steps."
)


def check_schedulers(state: ScriptState) -> None:
    is_scheduled = any(hasattr(each.step, "_wrapped_by_lr_sched") for each in state.optimizers)
    if b"last_epoch" not in state.capture(with_tables=False).contents and is_scheduled:
        raise InputError("a resume needs the state of the optimizer's scheduler; give it to Training too")


@contextmanager
def watching_optimizers(state: ScriptState, is_in_batch: Callable[[], bool]) -> Iterator[None]:
    ours = {each for module in state.modules for each in module.parameters()} | set(state.parameters)

    def check(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if optimizer in state.optimizers:
            if is_in_batch():
                raise InputError(
                    "optimizer.step() belongs after the loop over the step's batches. "
                    f"If it is there, {LOOP_LEFT_EARLY}"
                )
        elif any(each in ours for group in optimizer.param_groups for each in group["params"]):
            raise InputError(
                f"a {type(optimizer).__name__} steps the model, and a resume needs its state. "
                "Give it to Training too, under any keyword."
            )

    with register_optimizer_step_pre_hook(check):
        yield


def check_alike(digests: list[dict[str, str]], step: int) -> None:
    """Given each worker's digests, by object."""
    if parted := [
        name
        for name in dict.fromkeys(name for each in digests for name in each)
        if len({each.get(name) for each in digests}) > 1
    ]:
        raise JobError(
            f"after step {step} the workers differ in {' and '.join(parted)}, so the job stops before its "
            "next checkpoint. Most likely the script keeps a value that Paceline does not know, such as a "
            "counter or a random generator: put it in training.state, give it to Training as a keyword, or "
            "use step.number. Or its update depends on is_main, or on one worker's own batches."
        )


def is_closed_by_break() -> bool:
    """Python closes a loop's generator alike for `break` and for an exception. Only the instruction differs.

    Generators between the script and the caller, such as a progress bar's, are being closed too.
    """
    for frame, _ in walk_stack(sys._getframe(1)):
        if dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("POP_TOP", "POP_ITER"):
            return True
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            break
    return False
