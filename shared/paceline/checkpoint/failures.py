"""Decides whether a run goes on after a checkpoint could not be written. No I/O."""

from paceline.base.errors import JobError

_MOST_IN_A_ROW = 3


class CheckpointFailures:
    def __init__(self) -> None:
        self._in_a_row = 0

    def record(self, step: int, problem: str | None, *, is_required: bool) -> str | None:
        """Raises JobError if the run must end. Otherwise it returns the warning for a failure."""
        if not problem:
            self._in_a_row = 0
            return None
        self._in_a_row += 1
        failure = f"cannot write the checkpoint of step {step}: {problem}"
        if is_required or self._in_a_row >= _MOST_IN_A_ROW:
            raise JobError(f"{failure}. Earlier checkpoints are whole; mend this and run again.")
        return f"{failure}. Training goes on, and the next one is tried when it is due."
