"""Alibaba's PAI-DLC: equal pods, each of which picks its services by its RANK, or a user's own command.

The service has no token for repeats, so the job's name is the token. A request that got no answer is
looked for, several times since a list may lag, before it is sent again.
"""

import json
import logging
import math
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from paceline.base.errors import InputError, PacelineError
from paceline.base.terminal import echo
from paceline.base.values import Json
from paceline.checkpoint.launch_record import State
from paceline.checkpoint.submission_record import Submission
from paceline.config.job import AnyJob
from paceline.config.launch import LaunchConfig, Mount, mebibytes
from paceline.launch.backends.base import JobPayload, Scheduler, SchedulerReport, Unanswered
from paceline.launch.backends.calls import retry_until_found, with_retries
from paceline.launch.backends.dlc_api import DlcApi, NoSuchJob, Throttled
from paceline.launch.nodes.job_bundle import BUNDLE, as_variable
from paceline.launch.nodes.placement import needs_of

log = logging.getLogger(__name__)

STATES: dict[str, State] = {
    "Creating": "pending",
    "Queuing": "pending",
    "Bidding": "pending",
    "EnvPreparing": "pending",
    "SanityChecking": "pending",
    "Restarting": "pending",
    "Running": "running",
    "Stopping": "running",
    "SucceededReserving": "succeeded",
    "Succeeded": "succeeded",
    "FailedReserving": "failed",
    "Failed": "failed",
    "Stopped": "stopped",
}
"""A status that is not here counts as pending, so that nothing is ended on a guess."""

_RELEASED = ("Stopping", "Succeeded", "Failed", "Stopped")
_MOST_LOG_LINES = 2000
_LONGEST_REQUEST_BYTES = 65_536
_LONGEST_BUNDLE_BYTES = 60_000


class Dlc(Scheduler):
    NAME = "dlc"

    def __init__(self, config: LaunchConfig) -> None:
        super().__init__(config)
        self._dlc = config.dlc
        self._may_exist = False

    def check(self) -> None:
        self._check_settings()
        try:
            with_retries(lambda: self._api.named("paceline-check"), tries=5)
        except Unanswered as error:
            raise InputError(f"{error}\nCheck launch.dlc.region, and this machine's network.") from None

    def count_trainers(self, job: AnyJob) -> int | None:
        dlc = self._dlc
        if dlc.ecs_spec:
            return None
        if dlc.gpus and job.train.device != "cpu":
            return dlc.pod_count * max(dlc.gpus // (self.config.trainer.gpus or 1), 1)
        return max(job.train.batches_per_step, dlc.pod_count)

    def mounts(self, service: str) -> list[Mount]:
        dlc = self._dlc
        named = ((dlc.nas_data_source_id, dlc.nas_mount_path), (dlc.oss_data_source_id, dlc.oss_mount_path))
        return [Mount(source, target) for source, target in named if source]

    def explain_unmounted(self, service: str) -> str:
        return f"Use a URL, or set launch.dlc.nas_data_source_id and put it under {self._dlc.nas_mount_path}."

    def explain_no_gpu(self) -> str | None:
        """Which kinds of machine have GPUs is not known here."""
        if self._dlc.ecs_spec or self._dlc.gpus:
            return None
        return super().explain_no_gpu() if self._dlc.gpus is None else "raise launch.dlc.gpus"

    def log_refusal(self, submission: Submission, text: str) -> None:
        """A job that is refused before the queue gets no run folder, so then only `log_dir` keeps it."""
        folder = Path(self._dlc.log_dir or submission.files)
        with suppress(OSError):
            if self._dlc.log_dir:
                folder.mkdir(parents=True, exist_ok=True)
            with (folder / f"{self._display_name(submission)}.log").open("a", encoding="utf-8") as file:
                echo(time.strftime("%Y-%m-%d %H:%M:%S"), text, file=file)

    def describe(self, payload: JobPayload) -> str:
        return json.dumps(self._request(payload), indent=2) + "\n"

    def submit(self, payload: JobPayload) -> str:
        try:
            return self._create(payload)
        except PacelineError as error:
            with suppress(OSError):
                Path(payload.submission.files).mkdir(parents=True, exist_ok=True)
            self.log_refusal(payload.submission, payload.without_secrets(str(error)))
            raise

    def find(self, submission: Submission) -> str | None:
        return next((job["JobId"] for job in self._api.named(self._display_name(submission))), None)

    def poll(self, submission: Submission) -> SchedulerReport | None:
        try:
            job = self._api.get(str(submission.id))
        except NoSuchJob:
            return None
        reason = ": ".join(filter(None, (job.get(key) for key in ("Status", "ReasonCode", "ReasonMessage"))))
        console = f"https://pai.console.aliyun.com/?regionId={self._dlc.region}"
        url = f"{console}&workspaceId={self._dlc.workspace_id}#/dlc/jobs/{submission.id}/overview"
        return SchedulerReport(STATES.get(job.get("Status", ""), "pending"), reason, url)

    def logs(self, submission: Submission, last: int | None) -> dict[str, list[str]]:
        found = {}
        with suppress(NoSuchJob):
            for pod in self._api.get(str(submission.id)).get("Pods", []):
                with suppress(InputError):  # It has not started.
                    found[pod["PodId"]] = self._api.logs(str(submission.id), pod["PodId"], last)
        for pod in (pod for pod, lines in found.items() if last is None and len(lines) >= _MOST_LOG_LINES):
            log.warning(
                "DLC gives only the last %d lines of %s; the run folder's logs/ has them all",
                _MOST_LOG_LINES,
                pod,
            )
        return found

    def interrupt(self, submission: Submission) -> None:
        self.release(submission)

    def release(self, submission: Submission) -> None:
        """A list reaches back only a week, so the job itself is asked for by its id."""
        ids = {job["JobId"] for job in self._api.named(self._display_name(submission))}
        for job_id in filter(None, ids | {submission.id}):
            with suppress(NoSuchJob):
                if self._api.get(job_id).get("Status") not in _RELEASED:
                    self._api.stop(job_id)

    @cached_property
    def _api(self) -> DlcApi:
        return DlcApi(self._dlc)

    def _create(self, payload: JobPayload) -> str:
        submission, request = payload.submission, self._request(payload)
        if self._may_exist and (found := retry_until_found(lambda: self.find(submission))):
            return found
        try:
            job_id = self._api.create(request)
        except Unanswered as error:
            self._may_exist |= not isinstance(error, Throttled)
            raise
        if self._may_exist:
            with suppress(PacelineError):  # `release` looks again.
                for twin in self._api.named(self._display_name(submission)):
                    if twin["JobId"] != job_id:
                        self._api.stop(twin["JobId"])
        return job_id

    def _check_settings(self) -> None:
        dlc = self._dlc
        if missing := [key for key in ("region", "workspace_id") if not getattr(dlc, key)]:
            raise InputError("\n".join(f"launch.dlc.{key} is missing; add it" for key in missing))
        if not (dlc.image or "image" in self.config.model_fields_set):
            raise InputError("launch.dlc.image is missing; name an image in a registry that DLC can reach")
        if not (dlc.ecs_spec or dlc.resource_id):
            raise InputError(
                "launch.dlc needs machines: set ecs_spec, or a quota's resource_id with cpus and memory"
            )
        if not dlc.command and dlc.pod_count > 1 and dlc.job_type != "PyTorchJob":
            raise InputError('launch.dlc.job_type: several pods need "PyTorchJob", which gives each a RANK')

    def _display_name(self, submission: Submission) -> str:
        return "-".join(filter(None, (self._dlc.experiment_id, self._dlc.environment_id, submission.name)))

    def _request(self, payload: JobPayload) -> Json:
        self._check_settings()
        dlc, name = self._dlc, payload.submission.name
        pods: Json = {
            "Type": dlc.pod_type,
            "Image": dlc.image or self.config.image,
            "PodCount": dlc.pod_count,
        }
        pods |= {"EcsSpec": dlc.ecs_spec} if dlc.ecs_spec else {"ResourceConfig": self._resources(payload)}
        variables = {**self.config.env, **payload.secrets}
        if payload.bundle:
            pods["RestartPolicy"] = "ExitCode"  # After a signal, and not after the job's own failure.
            variables[BUNDLE] = as_variable(payload.bundle, _LONGEST_BUNDLE_BYTES, pack=True)
        tags = {"paceline": name, "experiment_id": dlc.experiment_id, "environment_id": dlc.environment_id}
        request = {
            "DisplayName": self._display_name(payload.submission),
            "JobType": dlc.job_type,
            "WorkspaceId": dlc.workspace_id,
            **({"ResourceId": dlc.resource_id} if dlc.resource_id else {}),
            "JobSpecs": [pods],
            "UserCommand": dlc.command or self._node_command(name),
            "Envs": variables,
            "DataSources": [
                {"DataSourceId": each.source, "MountPath": each.target} for each in self.mounts("")
            ],
            "Settings": {
                "Tags": {key: value for key, value in tags.items() if value},
                "TerminationGracePeriodSeconds": self.config.grace_seconds,
            },
        }
        if (size := len(json.dumps(request))) > _LONGEST_REQUEST_BYTES:
            raise InputError(
                f"the request takes {size:,} bytes, and DLC takes {_LONGEST_REQUEST_BYTES:,}. "
                "Shorten launch.dlc.command or launch.env."
            )
        return request

    def _node_command(self, name: str) -> str:
        if self._dlc.pod_count == 1:
            return f"exec paceline node paceline://127.0.0.1:6379/{name}"
        url = f'"paceline://$MASTER_ADDR:$MASTER_PORT/{name}"'
        return f"exec paceline node {url} --rank-from=RANK --nodes={self._dlc.pod_count}"

    def _resources(self, payload: JobPayload) -> dict[str, str]:
        dlc = self._dlc
        needs = needs_of(self.config, payload.submission.replicas, dlc.pod_count)
        if not (memory := mebibytes(dlc.memory) if dlc.memory else needs.mebibytes):
            raise InputError('launch.dlc.memory is missing; a pod in a quota needs it, such as "32G"')
        if dlc.gpus is not None and dlc.gpus < needs.gpus:
            raise InputError(
                f"launch.dlc.gpus is {dlc.gpus}, but the services of a pod ask for {needs.gpus}; remove it"
            )
        return {
            "CPU": str(dlc.cpus or needs.cpus),
            "GPU": str(needs.gpus if dlc.gpus is None else dlc.gpus),
            "Memory": f"{math.ceil(memory / 1024)}Gi",
        }
