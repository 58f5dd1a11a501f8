"""A run's state by the records in its folder, for `paceline status` and the dashboard alike.

The first rule that fits decides:
- A submission that has ended has the state that was written down for it.
- A submission whose head has not started is pending, whatever an earlier launch has left.
- A live launcher knows the state.
- The summary says how the run ended.
- A run that a coordinator or a script leads, with no launcher, is running.
- Any other run has stopped.
"""

import shlex
from typing import NamedTuple, Self

from paceline.checkpoint.launch_record import Launch, State, newest_launch
from paceline.checkpoint.run_folder import JOB, RunFolder, Summary
from paceline.checkpoint.submission_record import Submission, current_submission


class RunRecords(NamedTuple):
    launch: Launch | None = None
    summary: Summary | None = None
    submission: Submission | None = None
    has_leader: bool = False

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        """The summary is read last, since it is written before the launcher and the leader go."""
        submission = current_submission(folder)
        launch = submission.launch(folder) if submission else newest_launch(folder)
        if submission and not launch:
            return cls(submission=submission)
        has_leader = bool(folder.live_generation())
        return cls(launch, folder.read_summary(), submission, has_leader)

    @property
    def has_started(self) -> bool:
        return bool(self.launch or not self.submission)

    def state(self) -> State:
        if self.submission and self.submission.ending:
            return self.submission.ending
        if not self.has_started:
            return "pending"
        if self.launch and self.launch.is_live():
            return self.launch.state
        if self.summary:
            return self.summary.state
        return "running" if self.has_leader else "stopped"

    def is_interrupted(self) -> bool:
        """Whether its processes have gone without leaving a summary."""
        return self.has_started and not self.summary and self.state() == "stopped"

    def resume_command(self, folder: RunFolder) -> str | None:
        """None until the folder has its job file."""
        if not folder.files.exists(JOB):
            return None
        on = ["--on", self.submission.on] if self.submission else []
        return shlex.join(["paceline", "run", folder.files.url(JOB), *on])
