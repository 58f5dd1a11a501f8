"""The calls of Alibaba's PAI-DLC that a job needs, through its official SDK, as plain dictionaries."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.config.launch import DlcConfig
from paceline.launch.backends.base import Unanswered

KEY_VARIABLES = ("ALIBABA_CLOUD_ACCESS_KEY_ID", "ALIBABA_CLOUD_ACCESS_KEY_SECRET")
_PAGE_SIZE = 50
_TIMEOUT_MS = 30_000


class Throttled(Unanswered):
    """The call was turned away before it had any effect."""


class NoSuchJob(InputError):
    pass


class DlcApi:
    def __init__(self, config: DlcConfig) -> None:
        # With keys of its own, the SDK does not look for any, which would end at a metadata address.
        if missing := [name for name in KEY_VARIABLES if not os.environ.get(name)]:
            raise InputError(f"set {' and '.join(missing)} to an access key that may use PAI-DLC")
        try:
            from alibabacloud_pai_dlc20201203 import client, models
            from alibabacloud_tea_openapi.utils_models import Config
        except ImportError:
            raise InputError("--on dlc needs Alibaba's SDK: install Paceline with its `dlc` extra") from None
        protocol, _, host = (config.endpoint or f"pai-dlc.{config.region}.aliyuncs.com").rpartition("://")
        key, secret = (os.environ[name] for name in KEY_VARIABLES)
        settings = Config(
            access_key_id=key,
            access_key_secret=secret,
            security_token=os.environ.get("ALIBABA_CLOUD_SECURITY_TOKEN"),
            region_id=config.region,
            endpoint=host.rstrip("/"),
            protocol=protocol or "https",
            connect_timeout=_TIMEOUT_MS,
            read_timeout=_TIMEOUT_MS,
        )
        self._client, self._models, self._workspace = client.Client(settings), models, config.workspace_id

    def create(self, request: Json) -> str:
        with _translating_errors():
            return str(self._client.create_job(self._models.CreateJobRequest().from_map(request)).body.job_id)

    def get(self, job_id: str) -> Json:
        with _translating_errors():
            return dict(self._client.get_job(job_id, self._models.GetJobRequest()).body.to_map())

    def named(self, name: str) -> list[Json]:
        """Oldest first. The service's own search also finds names that are merely alike."""
        found: list[Json] = []
        for page in count(1):
            request = self._models.ListJobsRequest(
                display_name=name, workspace_id=self._workspace, page_number=page, page_size=_PAGE_SIZE
            )
            with _translating_errors():
                jobs = self._client.list_jobs(request).body.to_map().get("Jobs", [])
            found += [job for job in jobs if job["DisplayName"] == name]
            if len(jobs) < _PAGE_SIZE:
                break
        return sorted(found, key=lambda job: (job.get("GmtCreateTime", ""), job["JobId"]))

    def stop(self, job_id: str) -> None:
        with _translating_errors():
            self._client.stop_job(job_id)

    def logs(self, job_id: str, pod_id: str, last: int | None) -> list[str]:
        with _translating_errors():
            request = self._models.GetPodLogsRequest(max_lines=last)
            return list(self._client.get_pod_logs(job_id, pod_id, request).body.logs or [])


@contextmanager
def _translating_errors() -> Iterator[None]:
    """The SDK's errors have no common base, and one without a status never got an answer."""
    try:
        yield
    except Exception as error:
        cause = getattr(error, "inner_exception", None) or error
        status, code = getattr(cause, "status_code", None), str(getattr(cause, "code", None))
        said = f"{code}: {getattr(cause, 'message', '')}" if status else f"{type(cause).__name__}: {cause}"
        if status == 429 or code.startswith("Throttling"):
            raise Throttled(f"DLC is busy: {said}", (getattr(cause, "retry_after", 0) or 0) / 1000) from None
        if not status or status >= 500 or status == 408:
            raise Unanswered(f"DLC gave no answer: {said}") from None
        if status == 404 and not code.startswith("InvalidAccessKey"):
            raise NoSuchJob(f"DLC refused: {said}") from None
        is_about_keys = code.startswith(("InvalidAccessKey", "Signature")) or status in (401, 403)
        fix = f"\nCheck {' and '.join(KEY_VARIABLES)}." if is_about_keys else ""
        raise InputError(f"DLC refused: {said}{fix}") from None
