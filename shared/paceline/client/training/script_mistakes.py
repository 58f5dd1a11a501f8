"""Notices what a script must not do, or has forgotten, before that changes its result."""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import CodeType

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
def watching_optimizers(
    state: ScriptState, check_step: Callable[[torch.optim.Optimizer], None]
) -> Iterator[None]:
    """`check_step` sees each of the script's optimizers before it steps."""
    groups = {each: len(each.param_groups) for each in state.optimizers}
    ours = {each for module in state.modules for each in module.parameters()} | set(state.parameters)

    def check(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if optimizer in state.optimizers:
            if len(optimizer.param_groups) != groups[optimizer]:
                raise InputError(
                    "a group has been added to an optimizer, and a resume would not have it. Give the "
                    "optimizer all its groups at the start; it passes over parameters that are still frozen."
                )
            check_step(optimizer)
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


def place_in_script() -> tuple[CodeType, int] | None:
    """The instruction that is running or closing the calling generator, through any others."""
    for frame, _ in walk_stack(sys._getframe(1)):
        if not frame.f_code.co_flags & inspect.CO_GENERATOR or _is_break(frame.f_code, frame.f_lasti):
            return frame.f_code, frame.f_lasti
    return None


def is_left_in_order(resumed_at: tuple[CodeType, int] | None, closed_at: tuple[CodeType, int] | None) -> bool:
    """Python closes a loop's generator alike for `break` and for an exception. Only the instruction differs.

    The `for` itself closes it when something like `zip` or `islice` has run out.
    """
    if not closed_at:
        return False
    return _is_break(*closed_at) or (closed_at == resumed_at and _name_of(*closed_at) == "FOR_ITER")


def _is_break(code: CodeType, at: int) -> bool:
    return _name_of(code, at) in ("POP_TOP", "POP_ITER")


def _name_of(code: CodeType, at: int) -> str:
    return dis.opname[code.co_code[at]]
