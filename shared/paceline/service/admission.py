"""A member's side of admission. One whose bits differ starts itself again, once, to compute as the run does.

torch and its libraries choose their instructions as they load, from the processor and these variables.
"""

import logging
import os
import sys
from collections.abc import Awaitable, Callable, Mapping

from paceline.base.values import PORTABLE_FLAG
from paceline.service.service import Service
from paceline.wire.messages.admission import Admit, Admitted, Arithmetic

log = logging.getLogger(__name__)

ACCEPT = "To go on with this arithmetic from the last checkpoint, add train.accept_new_arithmetic=true."
_AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
PORTABLE = _AVX2 | {"MKL_CBWR": "COMPATIBLE", PORTABLE_FLAG: "1"}
_VARIABLES = (*PORTABLE, "MKL_ENABLE_INSTRUCTIONS")
_HAS_RESTARTED = "PACELINE_HAS_RESTARTED"


def own_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def variables_to_match(own: Arithmetic, expected: Arithmetic) -> dict[str, str]:
    theirs = {name: value for name, value in expected.environment.items() if name in _VARIABLES}
    if expected.environment.get("instructions") == "AVX512":
        theirs.pop("ATEN_CPU_CAPABILITY", None)  # A processor that lacks it would crash.
    elif (expected.environment.get("instructions"), own.environment.get("instructions")) == (
        "AVX2",
        "AVX512",
    ):
        return _AVX2 | ({} if theirs else {"MKL_ENABLE_INSTRUCTIONS": "AVX2"}) | theirs
    return theirs


def differences(own: Arithmetic, expected: Arithmetic) -> str | None:
    if not (differing := [name for name, bits in own.bits.items() if expected.bits.get(name, bits) != bits]):
        return None
    ours, theirs = own.environment, expected.environment
    names = (name for name in {**theirs, **ours} if ours.get(name) != theirs.get(name))
    causes = "; ".join(
        f"{name} is {ours.get(name, 'unset')}, not {theirs.get(name, 'unset')}" for name in names
    )
    unknown = "its processor and versions are the same, so its hardware or the code is at fault"
    return f"it gets other bits for {' and '.join(differing)}, and {causes or unknown}"


class Admission:
    def __init__(self, service: Service, compute: Callable[[Admit], Awaitable[Arithmetic]]) -> None:
        self._service, self._compute = service, compute
        self._own: Arithmetic | None = None
        service.heartbeats.update(on_trial=True)

    async def answer(self, order: Admit) -> Admitted:
        if not order.plan.train.promises_same_bits:
            self._service.heartbeats.update(on_trial=False)
            return Admitted(arithmetic=Arithmetic())
        if order.plan.train.portable:
            _restart_with(PORTABLE)
        if self._own is None:
            found = await self._compute(order)
            self._own = found.model_copy(update={"environment": found.environment | own_variables()})
        if problem := differences(self._own, order.expected):
            _restart_with(variables_to_match(self._own, order.expected))
            self.leave_out(problem)
        elif self._own.bits.keys() <= order.expected.bits.keys():
            self._service.heartbeats.update(on_trial=False)
        return Admitted(arithmetic=self._own, problem=problem)

    def leave_out(self, reason: str) -> None:
        """It stays, idle, so that no launcher starts another on the same device."""
        if not self._service.heartbeats.heartbeat.left_out:
            log.warning("left out: %s", reason)
        self._service.heartbeats.update(left_out=reason, ready=False)


def _restart_with(variables: Mapping[str, str]) -> None:
    if variables == own_variables() or _HAS_RESTARTED in os.environ:
        return
    log.info(
        "starting again with %s",
        " ".join(map("=".join, variables.items())) or "its processor's own instructions",
    )
    sys.stdout.flush()
    kept = {name: value for name, value in os.environ.items() if name not in _VARIABLES}
    os.execve(sys.executable, sys.orig_argv, {**kept, **variables, _HAS_RESTARTED: "1"})
