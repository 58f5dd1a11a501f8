"""From a job file to what a scheduler is given, with every check that needs no place in its queue."""

import json
import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from paceline.base.digest import digest
from paceline.base.errors import InputError
from paceline.base.url_secrets import URL_SECRETS, known_secrets
from paceline.checkpoint.run_folder import SUBMISSIONS, RunFolder
from paceline.config.job import Job
from paceline.config.load import dump_job, load_job, load_launch
from paceline.launch.backends.base import HIDDEN, JobOrder
from paceline.launch.backends.selection import scheduler_for
from paceline.launch.environment import settings_to_pass_on, uses_of_settings, warn_of_what_stays
from paceline.launch.job_bundle import Bundle
from paceline.launch.join_info import REDIS_URL, SECRET
from paceline.launch.path_checks import Use, by_service, check_mounted, is_elsewhere, uses_of
from paceline.launch.service_commands import command_of
from paceline.launch.submission import Submission, new_name, newest_number
from paceline.launch.subprocess_check import rehearse

log = logging.getLogger(__name__)


class JobRequest:
    def __init__(self, path: Path, overrides: Sequence[str], on: str) -> None:
        settings = load_launch(path, overrides)
        launch, self._out = settings.launch, settings.out
        is_own_command = on == "dlc" and launch.dlc.command
        from_shell = {} if is_own_command else settings_to_pass_on(launch)
        overrides = [*overrides, *(_override(f"launch.env.{name}", from_shell[name]) for name in from_shell)]
        self._path, self._overrides = path, overrides
        self.scheduler = scheduler_for(on, launch.model_copy(update={"env": launch.env | from_shell}))
        self.job = None if is_own_command else self._counted(load_job(path, overrides))
        settings_text = dump_job(self.job) if self.job else ""
        self._urls = {name: url for name, url in known_secrets().items() if name in settings_text}
        if self._urls:
            with_urls = {"secrets": [*launch.secrets, URL_SECRETS]}
            self.scheduler = scheduler_for(on, self.scheduler.config.model_copy(update=with_urls))
        self._uses = [*uses_of(self.job), *uses_of_settings(from_shell)] if self.job else []
        check_mounted(self._uses, self.scheduler)
        self._bundle = Bundle.of(self.job).dump() if self.job else None
        self._runs = path.absolute().parent / "runs"
        self._is_out_elsewhere = is_elsewhere(Use("out", self._out, "coordinator"), self.scheduler)
        stand_in = self._runs / f"{Path(self._out).name}-{digest(self._out)[:8]}"
        self.folder = RunFolder(str(stand_in) if self._is_out_elsewhere else self._out)
        """The run folder, or if only the cluster has that, one here that remembers the job."""

    def submission(self, name: str | None = None) -> Submission:
        replicas = self.job.replicas.model_dump(exclude_none=True) if self.job else {}
        return Submission.of_this_process(
            folder=self.folder.location,
            number=newest_number(self.folder) + 1,
            on=self.scheduler.NAME,
            name=name or new_name(self._out),
            config=self.scheduler.config,
            files=str(self.folder.files.local_path(SUBMISSIONS) or self._runs / SUBMISSIONS),
            replicas=replicas,
            paths=by_service(self._uses),
            launches_before=self.folder.launches.newest(),
        )

    def settle(self) -> None:
        """Write out what another shell might choose otherwise, such as kubectl's context."""
        self.scheduler = scheduler_for(self.scheduler.NAME, self.scheduler.settled())

    def order(self, submission: Submission, secret: str | None) -> JobOrder:
        """Without the job's secret, it is for showing, and has none of the user's either."""
        names = self.scheduler.config.secrets
        values = os.environ | {URL_SECRETS: json.dumps(self._urls)}
        secrets = {name: values[name] if secret else HIDDEN for name in names}
        return JobOrder(submission, self._bundle, secrets | ({SECRET: secret or HIDDEN} if self.job else {}))

    def check(self) -> None:
        """The checks of a run on this machine, as far as it has the job's files."""
        config = self.scheduler.config
        if missing := [name for name in config.secrets if not os.environ.get(name)]:
            raise InputError(f"launch.secrets names {missing[0]}, which is not set in this shell; set it")
        self.folder.check_usable()
        if not self.job:
            return
        self._check_gpus(self.job)
        warn_of_what_stays(self.job, self.scheduler)
        if not config.check:
            return
        unseen = [use for use in self._uses if use.key != "out" and is_elsewhere(use, self.scheduler)]
        environment = {name: value for name, value in os.environ.items() if name != REDIS_URL} | config.env
        with tempfile.TemporaryDirectory() as scratch:
            out = [_override("out", scratch)] if self._is_out_elsewhere else []
            if not unseen:
                job = (self._path, *self._overrides, *out, "train.device=cpu")
                rehearse(command_of("launcher", "run", "--dry-run", "--", *job), environment)
                return
            log.warning(
                "%s is on no disk of this machine, so it is checked when the job starts", unseen[0].path
            )
            if all(use.service != "trainer" for use in unseen):
                Path(scratch, "job.toml").write_text(dump_job(self.job), encoding="utf-8")
                rehearse(command_of("trainer", "check", Path(scratch, "job.toml")), environment)

    def _check_gpus(self, job: Job) -> None:
        if job.train.device == "cpu" or not (fix := self.scheduler.explain_no_gpu()):
            return
        problem = f'train.device is "{job.train.device}", but a trainer would get no GPU; {fix}'
        if job.train.device != "auto" and self.scheduler.config.check:
            raise InputError(problem)
        log.warning('%s, or train.device = "cpu"', problem)

    def _counted(self, job: Job) -> Job:
        if job.replicas.trainer == 0:
            raise InputError(
                f"replicas.trainer is 0, but on {self.scheduler.NAME} none would come from elsewhere"
            )
        trainers = job.replicas.trainer or self.scheduler.count_trainers(job)
        return job.model_copy(update={"replicas": job.replicas.model_copy(update={"trainer": trainers})})


def _override(key: str, text: str) -> str:
    return f"{key}={json.dumps(text, ensure_ascii=False)}"
