"""A scheduled job's head: how long it waits, and what it logs."""

import json
import os
import time

import pytest
import yaml

import paceline
from paceline.checkpoint.launch_record import newest_launch
from paceline.checkpoint.run_folder import GenerationClaim, RunFolder, Summary
from paceline.config.grace_period import GRACE_SECONDS, checkpoint_seconds
from paceline.config.load import load_job
from paceline.launch.logs import folder_lines
from paceline.launch.nodes.job_bundle import JobBundle
from paceline.service.logs import log_format_in
from paceline_launcher.nodes.joined_nodes import JoinedNodes
from paceline_launcher.nodes.launch_recorder import LaunchRecorder
from tests.deploy.samples import SECRET, write_launch
from tests.ports import free_port
from tests.system import harness


def test_a_head_whose_services_never_come_ends_the_job(tmp_path):
    launch = {"patience_seconds": 1, "grace_seconds": 900, "env": {"PACELINE_LOG_FORMAT": "json"}}
    env = os.environ | {"PACELINE_BUNDLE": JobBundle.of(load_job(write_launch(tmp_path, launch))).dump()}
    url = f"paceline://127.0.0.1:{free_port()}/job"
    said = harness.paceline("node", url, "--service=coordinator", env=env, status=1)
    assert "the job has had no loader for 1 s" in said
    assert harness.Results(tmp_path / "run").summary["state"] == "failed"
    assert newest_launch(RunFolder(str(tmp_path / "run"))).grace_seconds == 900
    lines = list(paceline.Run(tmp_path / "run").logs(service="launcher"))
    assert {json.loads(line)["service"] for line in lines} == {"launcher"}


def test_a_service_that_comes_back_starts_the_wait_anew(job):
    nodes = JoinedNodes(None, JobBundle.of(load_job(job)), SECRET)
    for absent, now in ((["trainer"], 0), ([], 3000), (["trainer"], 3001), (["trainer"], 6000)):
        assert nodes.note_absent(absent, now) is None
    assert "no trainer for 3600 s" in str(nodes.note_absent(["loader", "trainer"], 7000))


@pytest.mark.parametrize("has_ended", [True, False])
def test_a_new_head_waits_for_no_coordinator_that_has_ended_elsewhere(tmp_path, has_ended):
    folder = RunFolder(str(tmp_path / "run"))
    claim = GenerationClaim.of_this_process(job_id="before", redis="redis", bus="bus")
    folder.generations.claim(1, claim.model_copy(update={"host": "another"}))
    if has_ended:
        folder.write_summary(Summary(state="stopped"))
    LaunchRecorder(folder, "now", tmp_path, 1)
    assert (folder.read_summary(), folder.live_generation() is None) == (None, has_ended)


def test_the_grace_has_one_home(tmp_path, pytestconfig):
    assert [checkpoint_seconds(each) for each in (10, GRACE_SECONDS, 900)] == [9, 300, 870]
    compose = yaml.safe_load((pytestconfig.rootpath / "deploy/compose.yaml").read_text())
    assert compose["services"]["params"]["stop_grace_period"] == f"{GRACE_SECONDS}s"
    job = write_launch(tmp_path, {})
    assert "--signal=TERM@120 " in paceline.dry_run(job, on="slurm")
    assert "--signal=TERM@900 " in paceline.dry_run(job, "launch.grace_seconds=900", on="slurm")


def test_text_and_json_logs_merge_by_time(tmp_path, monkeypatch):
    text = ["2026-01-05 18:30:01,000 a INFO first", "2026-01-05 18:30:03,000 a INFO third"]
    middle = json.dumps({"time": "2026-01-05T09:30:02.000+00:00"})
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/a.log").write_text("".join(f"{line}\n" for line in text))
    (tmp_path / "logs/b.log").write_text(f"{middle}\n")
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EAST-9")
        time.tzset()
        merged = list(folder_lines(RunFolder(str(tmp_path)).files, "", lambda: False))
    time.tzset()
    assert merged == [text[0], middle, text[1]]
    with pytest.raises(paceline.InputError, match="PACELINE_LOG_FORMAT is 'xml'"):
        log_format_in({"PACELINE_LOG_FORMAT": "xml"})
