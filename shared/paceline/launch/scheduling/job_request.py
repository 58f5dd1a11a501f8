"""From a job file to what a scheduler is given, with every check that needs no place in its queue."""

import json
import logging
import os
import re
import secrets
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from paceline.base.digest import digest
from paceline.base.errors import InputError
from paceline.base.url_secrets import URL_SECRETS, known_secrets
from paceline.checkpoint.run_folder import SUBMISSIONS, RunFolder
from paceline.checkpoint.submission_record import Submission, newest_number
from paceline.config.job import AnyJob, Job, ScriptJob
from paceline.config.load import dump_job, folder_of, load_any_job, load_launch
from paceline.launch.backends.base import HIDDEN, JobPayload
from paceline.launch.backends.selection import scheduler_for
from paceline.launch.nodes.job_bundle import JobBundle
from paceline.launch.nodes.join_info import SECRET
from paceline.launch.scheduling.environment import settings_to_pass_on, uses_of_settings, warn_of_missing_keys
from paceline.launch.scheduling.path_checks import PathUse, by_service, check_mounted, is_elsewhere, uses_of
from paceline.launch.service_commands import override

log = logging.getLogger(__name__)

_environment_lock = threading.Lock()


class JobRequest:
    def __init__(self, path: str | Path, overrides: Sequence[str], on: str) -> None:
        settings = load_launch(path, overrides)
        launch, self._out = settings.launch, settings.out
        is_own_command = on == "dlc" and launch.dlc.command
        from_shell = {} if is_own_command else settings_to_pass_on(launch)
        overrides = [*overrides, *(override(f"launch.env.{name}", from_shell[name]) for name in from_shell)]
        self._path, self._overrides = path, overrides
        self.scheduler = scheduler_for(on, launch.model_copy(update={"env": launch.env | from_shell}))
        self.job = None if is_own_command else self._counted(load_any_job(path, overrides))
        settings_text = dump_job(self.job) if self.job else ""
        self._urls = {name: url for name, url in known_secrets().items() if name in settings_text}
        if self._urls:
            with_urls = {"secrets": [*launch.secrets, URL_SECRETS]}
            self.scheduler = scheduler_for(on, self.scheduler.config.model_copy(update=with_urls))
        self._uses = [*uses_of(self.job), *uses_of_settings(from_shell)] if self.job else []
        check_mounted(self._uses, self.scheduler)
        self._bundle = JobBundle.of(self.job).dump() if self.job else None
        self._runs = folder_of(path).absolute() / "runs"
        self._is_out_elsewhere = is_elsewhere(PathUse("out", self._out, "coordinator"), self.scheduler)
        local_record = self._runs / f"{Path(self._out).name}-{digest(self._out)[:8]}"
        self.folder = RunFolder(str(local_record) if self._is_out_elsewhere else self._out)
        """The run folder, or if only the cluster has that, one here that remembers the job."""

    def submission(self, name: str | None = None) -> Submission:
        replicas = (
            {name: count for name, count in self.job.replicas.processes().items() if count}
            if self.job
            else {}
        )
        return Submission.of_this_process(
            folder=self.folder.location,
            number=newest_number(self.folder) + 1,
            on=self.scheduler.NAME,
            name=name or _job_name(self._out),
            config=self.scheduler.config,
            files=str(self.folder.files.local_path(SUBMISSIONS) or self._runs / SUBMISSIONS),
            replicas=replicas,
            paths=by_service(self._uses),
            launches_before=self.folder.launches.newest(),
        )

    def resolve_config(self) -> None:
        """Pin the settings that another shell might choose otherwise, such as kubectl's context."""
        self.scheduler = scheduler_for(self.scheduler.NAME, self.scheduler.resolved_config())

    def payload(self, submission: Submission, secret: str | None) -> JobPayload:
        """Without the job's secret, it is for showing, and has none of the user's either."""
        names = self.scheduler.config.secrets
        values = os.environ | {URL_SECRETS: json.dumps(self._urls)}
        secrets = {name: values[name] if secret else HIDDEN for name in names}
        return JobPayload(
            submission, self._bundle, secrets | ({SECRET: secret or HIDDEN} if self.job else {})
        )

    def check(self) -> None:
        """The checks of a run on this machine, as far as it has the job's files."""
        config = self.scheduler.config
        if missing := [name for name in config.secrets if not os.environ.get(name)]:
            raise InputError(f"launch.secrets names {missing[0]}, which is not set in this shell; set it")
        self.folder.check_usable()
        if not self.job:
            return
        if isinstance(self.job, Job):  # A script chooses its own device.
            self._check_gpus(self.job)
        warn_of_missing_keys(self.job, self.scheduler)
        if not config.check:
            return
        from paceline.launch import preflight

        unseen = [use for use in self._uses if use.key != "out" and is_elsewhere(use, self.scheduler)]
        with tempfile.TemporaryDirectory() as scratch, _with_variables(config.env):
            if unseen:
                where = unseen[0].path
                log.warning("%s is on no disk of this machine, so it is checked when the job starts", where)
                if all(use.service != "trainer" for use in unseen):
                    preflight.check_model(self.job)
            else:
                out = [override("out", scratch)] if self._is_out_elsewhere else []
                overrides = [*self._overrides, *out, *["train.device=cpu"] * isinstance(self.job, Job)]
                preflight.check_model(preflight.load_checked_job(self._path, overrides)[0])

    def _check_gpus(self, job: Job) -> None:
        if job.train.device == "cpu" or not (fix := self.scheduler.explain_no_gpu()):
            return
        problem = f'train.device is "{job.train.device}", but a trainer would get no GPU; {fix}'
        if job.train.device != "auto" and self.scheduler.config.check:
            raise InputError(problem)
        log.warning('%s, or train.device = "cpu"', problem)

    def _counted(self, job: AnyJob) -> AnyJob:
        if job.replicas.trainer == 0:
            raise InputError(
                f"replicas.trainer is 0, but on {self.scheduler.NAME} none would come from elsewhere"
            )
        if isinstance(job, ScriptJob) and not (
            job.replicas.trainer or "batches_per_step" in job.train.model_fields_set
        ):
            raise InputError(
                f"say how many workers the script gets on {self.scheduler.NAME}, as in replicas.trainer=4"
            )
        trainers = job.replicas.trainer or self.scheduler.count_trainers(job)
        return job.model_copy(update={"replicas": job.replicas.model_copy(update={"trainer": trainers})})


@contextmanager
def _with_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Set the job's own variables for a while, since its data may be reachable only with them."""
    with _environment_lock:
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name in variables.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)


def _job_name(out: str) -> str:
    """Fit for any scheduler, and as a host name, with a service's name after it."""
    words = re.findall(r"[a-z0-9]+", out.rstrip("/").rpartition("/")[2].lower())
    return "-".join(filter(None, ("paceline", "-".join(words)[:24].strip("-"), secrets.token_hex(4))))
