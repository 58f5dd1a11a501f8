"""Two plain machines, each of which is lost in turn, with `out` on S3. moto stands in for S3."""

import json
import os
import re
import sys

import pytest

from tests.deploy.real.network import Network
from tests.system.harness import wait_until

OUT = "s3://runs/tiny"
MAKE_BUCKET = "import boto3; boto3.client('s3').create_bucket(Bucket='runs')"
READ_METRICS = f"import fsspec; print(fsspec.open('{OUT}/metrics.jsonl', 'r').open().read(), end='')"


@pytest.mark.timeout(900)
def test_either_machine_may_be_lost(tmp_path, job, faults, reference):
    with Network(tmp_path) as network:
        store, first, second, spare = map(network.add, ("store", "first", "second", "spare"))
        keys = {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        env = os.environ | faults.env | keys | {"AWS_ENDPOINT_URL": f"http://{store.address}:5000"}
        store.start(sys.executable, "-m", "moto.server", "-H", store.address, "-p", 5000)
        wait_until(lambda: "Running on" in store.output, "the store")
        spare.run(sys.executable, "-c", MAKE_BUCKET, env=env)

        def lead():
            return first.start("paceline", "run", job, f"out={OUT}", f"--listen={first.address}", env=env)

        def until(condition, what):
            wait_until(lambda: head.poll() is not None or condition(), what, 300)
            assert head.poll() is None, first.output

        def until_both_train(step):
            def is_so():
                status = json.loads(spare.run("paceline", "status", OUT, "--json", env=env))
                ready = {
                    m["host"] for m in status["members"] if (m["service"], m["state"]) == ("trainer", "ready")
                }
                return status["step"] == step and ready == {"first", "second"}

            until(is_so, f"both machines at step {step}")

        faults.hold(6)
        head = lead()
        until(lambda: "paceline join" in first.output, "the invitation")
        join = [*re.search(r"paceline join \S+", first.output)[0].split(), "--trainers=1"]
        second.start(*join, env=env)
        until_both_train(5)

        second.lose()
        faults.hold(16)
        until(lambda: "checkpoint of step 10 committed" in first.output, "steps with one machine")
        second.plug_in()
        guest = second.start(*join, env=env)
        until_both_train(15)

        first.lose()
        wait_until(lambda: "waiting for the head" in second.output, "the other machine's notice")
        first.plug_in()
        faults.hold(26)
        head = lead()
        until_both_train(25)
        assert re.search(r"checkpoint of step 20 committed", first.output)
        assert "step 1/40" not in first.output

        faults.hold(None)
        assert (head.wait(300), guest.wait(60)) == (0, 0), first.output + second.output
        assert reference.summary["weights_sha256"] in first.output
        metrics = map(json.loads, spare.run(sys.executable, "-c", READ_METRICS, env=env).splitlines())
        assert [(each["step"], each["loss"]) for each in metrics] == [
            (each["step"], each["loss"]) for each in reference.metrics
        ]
        assert "direct TCP" in spare.run("paceline", "logs", OUT, "--service=trainer-0.second", env=env)
