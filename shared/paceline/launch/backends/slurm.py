"""Slurm: one allocation, with one `paceline node` on each of its machines. It needs no accounting.

The machines must share this one's files and Python. Settings go to `sbatch` as arguments, since a
`#SBATCH` line cannot hold every text, and secrets in the environment that the job inherits.
"""

import os
import shlex
from pathlib import Path

from paceline.base.errors import InputError
from paceline.checkpoint.launch_record import State
from paceline.checkpoint.submission_record import Submission
from paceline.config.job import AnyJob
from paceline.config.launch import Mount
from paceline.launch.backends.base import JobPayload, Scheduler, SchedulerReport, Unanswered
from paceline.launch.backends.calls import Program
from paceline.launch.nodes.job_bundle import BUNDLE, as_variable
from paceline.launch.nodes.join_info import REDIS_URL, port_for
from paceline.launch.nodes.placement import needs_of
from paceline.launch.service_commands import command_of

_GET = "Run this on a login node of the cluster."
_OUTAGES = r"timed out|unable to contact|temporarily|zero bytes|connect(ion)? (failure|refused|reset)"
sbatch = Program("sbatch", _GET, _OUTAGES)
squeue, scancel = (Program(name, _GET, _OUTAGES, ("SQUEUE_", "SCANCEL_")) for name in ("squeue", "scancel"))

_STATES: dict[State, tuple[str, ...]] = {
    "running": ("RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT", "RESIZING"),
    "succeeded": ("COMPLETED",),
    "stopped": ("CANCELLED", "PREEMPTED", "TIMEOUT", "DEADLINE"),
    "failed": ("FAILED", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY", "REVOKED"),
}
"""In any other state a job waits, and may yet run."""
_WARNING_SECONDS = 120
"""Before the time limit, unless the job says. The default grace would use up a short allocation."""
_LONGEST_WARNING_SECONDS = 65_535
_UNTRACKABLE = ("SBATCH_ARRAY_INX", "SBATCH_CLUSTERS", "SLURM_CLUSTERS", "SBATCH_WAIT")
_CLUSTER_ACCESS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_MAY_GIVE_GPUS = ("--gres", "--gpus", "--tres-per", "--exclusive")


class Slurm(Scheduler):
    NAME = "slurm"
    INHERITS_SHELL = True

    def check(self) -> None:
        if names := [name for name in _UNTRACKABLE if name in os.environ]:
            raise InputError(f"with {names[0]}, Paceline could not follow the job; unset it")
        sbatch("--version")
        try:
            squeue("--noheader", "--name=paceline", seconds=30)
        except Unanswered as error:
            raise InputError(f"{error}. See whether `scontrol ping` finds the controller.") from None

    def count_trainers(self, job: AnyJob) -> int:
        return max(job.train.batches_per_step, self.config.slurm.nodes)

    def mounts(self, service: str) -> list[Mount]:
        return []

    def explain_no_gpu(self) -> str | None:
        is_in_options = any(option.startswith(_MAY_GIVE_GPUS) for option in self.config.slurm.options)
        is_in_shell = any(name.startswith(("SBATCH_GRES", "SBATCH_GPUS")) for name in os.environ)
        return None if is_in_options or is_in_shell else super().explain_no_gpu()

    def describe(self, payload: JobPayload) -> str:
        script, end = self._script(payload), "END"
        while end in script:
            end += "_"
        return f"{shlex.join(['sbatch', *self._options(payload.submission)])} <<'{end}'\n{script}{end}\n"

    def submit(self, payload: JobPayload) -> str:
        if found := self.find(payload.submission):
            return found
        Path(payload.submission.files).mkdir(parents=True, exist_ok=True)
        environment = {name: value for name, value in os.environ.items() if _is_passed_on(name)}
        output = sbatch(
            *self._options(payload.submission),
            stdin=self._script(payload),
            environment=environment | dict(payload.secrets),
        )
        return output.split()[-1].partition(";")[0]

    def find(self, submission: Submission) -> str | None:
        return min(self._jobs(submission), key=int, default=None)

    def poll(self, submission: Submission) -> SchedulerReport | None:
        if not (found := self._jobs(submission).get(submission.id or "")):
            return None
        word, reason = found
        state = next((state for state, words in _STATES.items() if word in words), None)
        return SchedulerReport(state or "pending", word if reason in ("None", "") else f"{word}: {reason}")

    def logs(self, submission: Submission, last: int | None) -> dict[str, list[str]]:
        path = _output(submission)
        if not path.exists():
            return {}
        with path.open("rb") as file:
            start = file.seek(max(path.stat().st_size - 500 * last, 0) if last else 0)
            lines = file.read().decode(errors="replace").split("\n")
        return {"": lines[1 if start else 0 : -1]}

    def interrupt(self, submission: Submission) -> None:
        """A plain `scancel` would leave a checkpoint only the cluster's KillWait, which is often 30 s."""
        for job_id, (word, _) in self._jobs(submission).items():
            try:
                if word in ("PENDING", "CONFIGURING", "SUSPENDED") or word.startswith("REQUEUE"):
                    scancel(job_id)
                elif word == "RUNNING":
                    scancel("--signal=TERM", job_id)
            except InputError:  # It also refuses a job that has ended since the look.
                if self._jobs(submission).get(job_id, ("", ""))[0] == word:
                    raise

    def release(self, submission: Submission) -> None:
        scancel("--quiet", f"--name={submission.name}")

    def _jobs(self, submission: Submission) -> dict[str, tuple[str, str]]:
        """With their states and reasons. Slurm forgets a job a few minutes after its end."""
        lines = squeue(
            "--noheader", "--all", "--states=all", f"--name={submission.name}", "--format=%i|%T|%r"
        )
        rows = (line.split("|", 2) for line in lines.splitlines() if line.count("|") >= 2)
        return {job_id: (word, reason) for job_id, word, reason in rows}

    def _options(self, submission: Submission) -> list[str]:
        slurm = self.config.slurm
        needs = needs_of(self.config, submission.replicas, slurm.nodes)
        warning = self.config.grace_seconds if "grace_seconds" in self.config.model_fields_set else None
        values = {
            "job-name": submission.name,
            "dependency": "singleton",  # Should a lost request arrive after its repeat, the two never meet.
            "nodes": slurm.nodes,
            "ntasks-per-node": 1,
            "cpus-per-task": needs.cpus,
            "mem": needs.mebibytes and f"{needs.mebibytes}M",
            "gres": needs.gpus and f"gpu:{needs.gpus}",
            "partition": slurm.partition,
            "account": slurm.account,
            "time": slurm.time,
            "signal": f"TERM@{min(warning or _WARNING_SECONDS, _LONGEST_WARNING_SECONDS)}",
            "chdir": submission.files,
            "output": _literally(str(_output(submission))),
            "open-mode": "append",
            "export": "ALL",
        }
        options = [f"--{name}={value}" for name, value in values.items() if value]
        return ["--parsable", "--requeue", "--ignore-pbs", *options, *slurm.options]

    def _script(self, payload: JobPayload) -> str:
        name = payload.submission.name
        variables = {**self.config.env, BUNDLE: as_variable(payload.bundle or "")}
        node = shlex.join(command_of("launcher", "node", "--rank-from=SLURM_PROCID"))
        lines = [
            "#!/bin/sh",
            *(f"export {variable}={shlex.quote(value)}" for variable, value in variables.items()),
            'first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)',
            r"""head=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')""",
            "# This shell must outlast the SIGTERM of a preemption, or the checkpoint would be cut short.",
            "trap : TERM",
            'srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --export=ALL --kill-on-bad-exit=0 '
            f"--wait={self.config.grace_seconds} \\",
            f'    {node} --nodes="$SLURM_JOB_NUM_NODES" "paceline://$head:{port_for(name)}/{name}"',
            "status=$?",
            "# Slurm itself requeues no job that ends within the grace time of its preemption.",
            'case $status,$(squeue --noheader --jobs="$SLURM_JOB_ID" --Format=PreemptTime) in',
            '    143,*[0-9]*) scontrol requeue "$SLURM_JOB_ID" ;;',
            "esac",
            'exit "$status"',
        ]
        return "\n".join(lines) + "\n"


def _is_passed_on(variable: str) -> bool:
    """Within an allocation, Slurm's variables describe that one, and `srun` would take them for options."""
    if variable.startswith(("SLURM_", "SRUN_")) and variable not in _CLUSTER_ACCESS:
        return "SLURM_JOB_ID" not in os.environ and not variable.startswith("SLURM_CPU_BIND")
    return variable != REDIS_URL


def _output(submission: Submission) -> Path:
    return Path(submission.files, f"{submission.name}.out")


def _literally(path: str) -> str:
    """Slurm fills in the likes of %j, unless the name has a backslash, which must then be doubled."""
    return path.replace("\\", "\\\\") if "\\" in path else path.replace("%", "%%")
