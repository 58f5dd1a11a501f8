"""Kubernetes, through `kubectl`, so that every way of logging in to a cluster works.

The head's Job owns all the other objects. So the cluster itself removes them once that Job has ended,
whether or not anyone is watching.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress

from paceline.base.errors import InputError
from paceline.base.values import Json
from paceline.checkpoint.submission_record import Submission
from paceline.config.launch import SERVICES, LaunchConfig
from paceline.launch.backends.base import (
    JobPayload,
    Scheduler,
    SchedulerReport,
    Unanswered,
    refuse_to_scale_head,
)
from paceline.launch.backends.calls import Program
from paceline.launch.backends.kubernetes_manifests import (
    COMPONENT,
    FAILURES_PER_REPLICA,
    INSTANCE,
    as_yaml,
    objects_of,
)
from paceline.launch.nodes.placement import HEAD

kubectl = Program(
    "kubectl",
    "Install it, and give it a context for your cluster.",
    r"unable to connect|was refused|connection (refused|reset)|timeout|timed out|deadline exceeded|\bEOF\b"
    r"|TooManyRequests|InternalError|ServiceUnavailable|unable to handle|etcdserver|http2:",
)

_KINDS = "jobs,services,configmaps,secrets"


class Kubernetes(Scheduler):
    NAME = "kubernetes"

    def check(self) -> None:
        self._context()
        try:
            for kind in _KINDS.split(","):
                self._check_allowed(kind)
        except Unanswered as error:
            raise InputError(f"{error}\nSee whether `kubectl cluster-info` reaches the cluster.") from None

    def resolved_config(self) -> LaunchConfig:
        try:
            found = self._context()["contexts"][0]
        except InputError:
            return self.config  # A dry run needs no cluster, and `check` speaks for a real one.
        namespace = self.config.kubernetes.namespace or found["context"].get("namespace") or "default"
        cluster = self.config.kubernetes.model_copy(update={"context": found["name"], "namespace": namespace})
        return self.config.model_copy(update={"kubernetes": cluster})

    def explain_unmounted(self, service: str) -> str:
        return 'Use a URL, or mount a volume claim that holds it: launch.mounts = ["CLAIM:/path"].'

    def describe(self, payload: JobPayload) -> str:
        return as_yaml(objects_of(payload))

    def submit(self, payload: JobPayload) -> str:
        objects = objects_of(payload)
        for name in {each for service in SERVICES for each in self._claims(service)}:
            if not self._kubectl("get", "persistentvolumeclaims", "--ignore-not-found", "-o", "name", name):
                raise InputError(f"launch.mounts: the namespace has no volume claim {name!r}; create it")
        # On the server's side, since the client's would copy the Secret into an annotation.
        apply = ("apply", "--server-side", "--field-manager=paceline", "-o", "json", "--filename=-")
        head = json.loads(self._kubectl(*apply, stdin=as_yaml(objects)))["items"][-1]["metadata"]
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": head["name"], "uid": head["uid"]}
        for each in objects[:-1]:
            each["metadata"]["ownerReferences"] = [owner]
        self._kubectl(*apply, stdin=as_yaml(objects[:-1]))
        return payload.submission.name

    def find(self, submission: Submission) -> str | None:
        return submission.name if self.poll(submission) else None

    def poll(self, submission: Submission) -> SchedulerReport | None:
        found = self._get(submission, "jobs,pods")
        jobs = {each["metadata"]["labels"][COMPONENT]: each for each in found if each["kind"] == "Job"}
        report = _report(jobs, [each for each in found if each["kind"] == "Pod"])
        return report and SchedulerReport(
            report.state, report.reason, submission.url or self._url(submission)
        )

    def logs(self, submission: Submission, last: int | None) -> dict[str, list[str]]:
        found = {}
        for pod in self._get(submission, "pods"):
            with suppress(InputError):  # It has not started, or has just gone.
                name = pod["metadata"]["name"]
                found[name] = self._kubectl("logs", f"--tail={last or -1}", name).splitlines()
        return found

    def interrupt(self, submission: Submission) -> None:
        """In the foreground, so that the Job is there for as long as its pod writes the checkpoint."""
        head = f"{submission.name}-{HEAD}"
        self._kubectl("delete", "job", head, "--cascade=foreground", "--wait=false", "--ignore-not-found")

    def release(self, submission: Submission) -> None:
        self._kubectl("delete", _KINDS, _selector(submission), "--cascade=background", "--wait=false")

    def scale(self, submission: Submission, replicas: Mapping[str, int]) -> None:
        refuse_to_scale_head(replicas)
        for service, count in replicas.items():
            job = ("job", f"{submission.name}-{service}")
            # Never lower, since the failures so far still count.
            before = int(self._kubectl("get", *job, "-o", "jsonpath={.spec.backoffLimit}"))
            change = {"parallelism": count, "backoffLimit": max(before, FAILURES_PER_REPLICA * count)}
            self._kubectl("patch", *job, "--type=merge", f"--patch={json.dumps({'spec': change})}")

    def _claims(self, service: str) -> list[str]:
        return [mount.source for mount in self.mounts(service) if not mount.source.startswith("/")]

    def _check_allowed(self, kind: str) -> None:
        try:
            self._kubectl("auth", "can-i", "create", kind)
        except InputError as error:
            raise InputError(
                f"you may not create {kind} in this namespace ({error}). Ask for a role that may, "
                "or set launch.kubernetes.namespace."
            ) from None

    def _context(self) -> Json:
        """From the user's own settings, with no call to the cluster."""
        try:
            context: Json = json.loads(self._kubectl("config", "view", "--minify", "-o", "json"))
        except InputError as error:
            raise InputError(f"{error}\n`kubectl config get-contexts` lists the clusters.") from None
        return context

    def _url(self, submission: Submission) -> str:
        server = self._context()["clusters"][0]["cluster"]["server"]
        namespace = self.config.kubernetes.namespace
        return f"{server}/apis/batch/v1/namespaces/{namespace}/jobs/{submission.name}-{HEAD}"

    def _get(self, submission: Submission, kinds: str) -> list[Json]:
        return list(json.loads(self._kubectl("get", kinds, _selector(submission), "-o", "json"))["items"])

    def _kubectl(self, *arguments: str, stdin: str = "") -> str:
        named = self.config.kubernetes.model_dump(include={"context", "namespace"}, exclude_none=True)
        return kubectl(*(f"--{key}={value}" for key, value in named.items()), *arguments, stdin=stdin)


def _selector(submission: Submission) -> str:
    return f"--selector={INSTANCE}={submission.name}"


def _report(jobs: Mapping[str, Json], pods: list[Json]) -> SchedulerReport | None:
    if HEAD not in jobs:
        return None
    if _condition(jobs[HEAD], "Complete"):
        return SchedulerReport("succeeded", "Complete")
    for service in sorted(jobs, key=lambda service: service != HEAD):
        if failure := _condition(jobs[service], "Failed"):
            own = [pod for pod in pods if pod["metadata"]["labels"][COMPONENT] == service]
            errors = [each["message"].strip() for each in _containers(own, "terminated") if "message" in each]
            return SchedulerReport("failed", "\n".join([_explain(failure), *errors[-1:]]))
    if jobs[HEAD]["metadata"].get("deletionTimestamp"):
        return SchedulerReport("running", "Terminating")
    running = {
        pod["metadata"]["labels"][COMPONENT] for pod in pods if pod["status"].get("phase") == "Running"
    }
    waits = [
        *_containers(pods, "waiting"),
        *filter(None, (_condition(p, "PodScheduled", "False") for p in pods)),
    ]
    unstarted = ", ".join(sorted(jobs.keys() - running))
    reason = _explain(waits[0]) if waits else f"no pod runs yet for: {unstarted}" if unstarted else "Running"
    return SchedulerReport("running" if HEAD in running else "pending", reason)


def _condition(of: Json, kind: str, status: str = "True") -> Json | None:
    conditions = of.get("status", {}).get("conditions") or []
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, status)), None)


def _containers(pods: list[Json], state: str) -> Iterator[Json]:
    for pod in pods:
        for container in pod["status"].get("containerStatuses", []):
            if state in container["state"]:
                yield container["state"][state]


def _explain(condition: Json) -> str:
    return ": ".join(filter(None, (condition.get("reason"), condition.get("message"))))
