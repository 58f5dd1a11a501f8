"""Prints a job's Kubernetes objects, to apply without the launcher: render.py [JOB.toml [KEY=VALUE…]]"""

import sys
from pathlib import Path

from paceline.base.errors import PacelineError
from paceline.launch.backends.kubernetes_manifests import as_yaml, objects_of
from paceline.launch.scheduling.job_request import JobRequest

HEADING = """\
# Made by deploy/kubernetes/render.py. It needs the images and volume claims named below, and a secret:
#   openssl rand -hex 32 | tr -d '\\n' |
#     kubectl create secret generic paceline --from-file=PACELINE_SECRET=/dev/stdin
# The Job paceline-coordinator ends as the training does. To stop it earlier, and to clean up:
#   kubectl delete --filename paceline.yaml && kubectl delete secret paceline
"""


def render(job: Path, *overrides: str) -> str:
    request = JobRequest(job, overrides, "kubernetes")
    objects = objects_of(request.payload(request.submission("paceline"), None))
    return HEADING + as_yaml([each for each in objects if each["kind"] != "Secret"])


if __name__ == "__main__":
    job, *overrides = sys.argv[1:] or [str(Path(__file__).with_name("job.toml"))]
    try:
        print(render(Path(job), *overrides), end="")
    except PacelineError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
