"""A job as Kubernetes objects, all of built-in kinds: a Job for each service, and what they share.

The coordinator's pod is the head. It exits with 1 or 2 if the job has failed, which no restart would mend,
and with 143 if it was evicted. The other pods exit with 0 once the head dismisses them.
"""

import base64
import re

import yaml

from paceline.base.values import Json
from paceline.checkpoint.submission_record import Submission
from paceline.config.launch import Mount, Resources, mebibytes
from paceline.launch.backends.base import HIDDEN, JobPayload
from paceline.launch.nodes.job_bundle import BUNDLE, as_variable
from paceline.launch.nodes.join_info import HTTP_PORT, REDIS_PORT, container_command
from paceline.launch.nodes.placement import HEAD

INSTANCE = "app.kubernetes.io/instance"
COMPONENT = "app.kubernetes.io/component"
_IMAGE_GROUP = 1000
FAILURES_PER_REPLICA = 20


def objects_of(payload: JobPayload) -> list[Json]:
    submission = payload.submission
    secrets = {
        name: value if value == HIDDEN else base64.b64encode(value.encode()).decode()
        for name, value in payload.secrets.items()
    }
    variables = {**submission.config.env, BUNDLE: as_variable(payload.bundle or "")}
    address = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,  # The coordinator is ready only once it has reached Redis.
        "selector": _labels(submission, HEAD),
        "ports": [{"name": "redis", "port": REDIS_PORT}, {"name": "http", "port": HTTP_PORT}],
    }
    services = sorted(submission.replicas, key=lambda service: service == HEAD)
    return [
        _object("v1", "Secret", submission, None, data=secrets),
        _object("v1", "ConfigMap", submission, None, data=variables),
        _object("v1", "Service", submission, None, spec=address),
        *(_object("batch/v1", "Job", submission, each, spec=_job(submission, each)) for each in services),
    ]


def as_yaml(objects: list[Json]) -> str:
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=1 << 30)


def _object(version: str, kind: str, submission: Submission, service: str | None, **body: Json) -> Json:
    name = f"{submission.name}-{service}" if service else submission.name
    metadata: Json = {"name": name, "labels": _labels(submission, service)}
    if namespace := submission.config.kubernetes.namespace:
        metadata["namespace"] = namespace
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}


def _labels(submission: Submission, service: str | None) -> dict[str, str]:
    labels = {"app.kubernetes.io/name": "paceline", INSTANCE: submission.name}
    return labels | ({COMPONENT: service} if service else {})


def _job(submission: Submission, service: str) -> Json:
    """With no `completions`, a Job's size may change, and it starts no pod after one has succeeded."""
    rules = [
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [143]}},
        {
            "action": "FailJob",
            "onExitCodes": {"operator": "In", "values": [1, 2] if service == HEAD else [2]},
        },
    ]
    replicas = 1 if service == HEAD else submission.replicas[service]
    # The others go with the head. One that has failed must stay until then, since it is the only record.
    expiry = {"ttlSecondsAfterFinished": submission.config.kubernetes.keep_seconds} if service == HEAD else {}
    return {
        "parallelism": replicas,
        "backoffLimit": FAILURES_PER_REPLICA * replicas,
        "podFailurePolicy": {"rules": rules},
        **expiry,
        "template": {"metadata": {"labels": _labels(submission, service)}, "spec": _pod(submission, service)},
    }


def _pod(submission: Submission, service: str) -> Json:
    config, cluster = submission.config, submission.config.kubernetes
    mounts = {f"mount-{number}": mount for number, mount in enumerate(config.mounts_of(service))}
    volumes = {mount.source: name for name, mount in mounts.items()}  # A claim may be named only once.
    container = {
        "name": service,
        "image": config.image_of(service),
        # A bare name is in no registry, and with no tag Kubernetes would pull it though the node has it.
        "imagePullPolicy": None if "/" in config.image_of(service) else "IfNotPresent",
        "args": container_command(submission.name, service),
        "envFrom": [{"configMapRef": {"name": submission.name}}, {"secretRef": {"name": submission.name}}],
        "ports": [{"name": "http", "containerPort": HTTP_PORT}],
        "resources": _resources(config.resources(service)),
        "volumeMounts": [_mount(volumes[mount.source], mount) for mount in mounts.values()],
        "startupProbe": _probe("/healthz", failures=90),  # Longer than a node waits for its head.
        "livenessProbe": _probe("/healthz", failures=12),
        "readinessProbe": _probe("/readyz", failures=3),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False},
    }
    return _without_blanks(
        restartPolicy="Never",
        terminationGracePeriodSeconds=config.grace_seconds,
        enableServiceLinks=False,
        automountServiceAccountToken=bool(cluster.service_account),
        serviceAccountName=cluster.service_account,
        imagePullSecrets=cluster.pull_secret and [{"name": cluster.pull_secret}],
        nodeSelector=config.resources(service).node_selector,
        securityContext={"fsGroup": _IMAGE_GROUP, "fsGroupChangePolicy": "OnRootMismatch"},
        containers=[_without_blanks(**container)],
        volumes=[_volume(name, source) for source, name in volumes.items()],
    )


def _resources(own: Resources) -> Json:
    memory = own.memory and f"{mebibytes(own.memory)}Mi"
    return _without_blanks(
        requests=_without_blanks(cpu=own.cpus and f"{max(round(own.cpus * 1000), 1)}m", memory=memory),
        limits=_without_blanks(**{"memory": memory, "nvidia.com/gpu": own.gpus or None}),
    )


def _probe(path: str, failures: int) -> Json:
    get = {"path": path, "port": "http"}
    return {"httpGet": get, "periodSeconds": 10, "timeoutSeconds": 5, "failureThreshold": failures}


def _mount(volume: str, mount: Mount) -> Json:
    return _without_blanks(name=volume, mountPath=mount.target, readOnly=mount.is_read_only or None)


def _volume(name: str, source: str) -> Json:
    if source.startswith("/"):
        return {"name": name, "hostPath": {"path": source}}
    return {"name": name, "persistentVolumeClaim": {"claimName": source}}


def _without_blanks(**fields: object) -> Json:
    return {key: value for key, value in fields.items() if value not in (None, [], {})}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    """Kubernetes takes more words for numbers and truth values than PyYAML does, such as `y` and `1e3`."""
    is_word = re.fullmatch(r"(--|/)?[A-Za-z][\w./:=-]+", text, re.ASCII)
    is_page = "\n" in text and re.fullmatch(r"\w[ -~\n]*", text, re.ASCII)
    return dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, None if is_word else "|" if is_page else '"'
    )


_Dumper.add_representer(str, _represent_text)
