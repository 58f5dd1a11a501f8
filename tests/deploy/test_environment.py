"""What a submitted job takes from the shell, and what it is warned of."""

import os

import pytest
import yaml

import paceline
from paceline.config.load import load_job
from paceline.launch.backends.selection import scheduler_for
from paceline.launch.scheduling.environment import warn_of_missing_keys
from tests.deploy.samples import write_launch


def test_tls_and_the_log_format_go_with_the_job(tmp_path, monkeypatch):
    job = write_launch(tmp_path / "job", {"mounts": [str(tmp_path / "job")]})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PACELINE_TLS", "tls")
    monkeypatch.setenv("PACELINE_LOG_FORMAT", "json")
    shown = paceline.dry_run(job, on="docker")
    assert (
        shown.count(f"--env=PACELINE_TLS={tmp_path}/tls")
        == shown.count("--env=PACELINE_LOG_FORMAT=json")
        == 5
    )
    assert shown.count(f"target={tmp_path}/tls,readonly") == 2
    assert f"export PACELINE_TLS={tmp_path}/tls\n" in paceline.dry_run(job, on="slurm")
    with pytest.raises(paceline.InputError, match="PACELINE_TLS: on kubernetes, the params would not see"):
        paceline.dry_run(job, on="kubernetes")
    _, settings, *_ = yaml.safe_load_all(
        paceline.dry_run(job, "launch.env.PACELINE_TLS=/own", on="kubernetes")
    )
    assert settings["data"]["PACELINE_TLS"] == "/own"


def test_keys_that_stay_behind_are_named(job, tmp_path, monkeypatch, caplog):
    def warnings(on, *overrides):
        caplog.clear()
        loaded = load_job(job, ["launch.check=true", *overrides])
        warn_of_missing_keys(loaded, scheduler_for(on, loaded.launch))
        return caplog.text

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-key")
    on_s3 = "out=s3://runs/a"
    said = warnings("docker", on_s3)
    assert "AWS_SECRET_ACCESS_KEY" in said and "dummy-key" not in said
    assert "AWS_SECRET" not in warnings("docker", on_s3, 'launch.secrets=["AWS_SECRET_ACCESS_KEY"]')
    assert not warnings("docker") + warnings("slurm", on_s3)
    (tmp_path / ".cache/huggingface").mkdir(parents=True)
    (tmp_path / ".cache/huggingface/token").touch()
    assert "data.tokenizer is reached from here with ~/.cache" in warnings("dlc", "data.tokenizer=gpt2")
    monkeypatch.setenv("PACELINE_REDIS_URL", "redis://127.0.0.1:1")
    assert "a Redis of its own" in warnings("slurm")


def test_the_checks_see_the_jobs_variables_and_the_caller_keeps_its_own(tmp_path, monkeypatch):
    source = "import os, paceline\n\nclass Own(paceline.Source):\n    def read(self, part):\n"
    source += "        raise paceline.InputError(f\"saw {os.environ['OLD']} and {os.environ['NEW']}\")\n"
    job = write_launch(
        tmp_path, {"check": True, "env": {"OLD": "a", "NEW": "b"}}, data={"path": "own.py:Own"}
    )
    (tmp_path / "own.py").write_text(source)
    monkeypatch.setenv("OLD", "mine")
    with pytest.raises(paceline.InputError, match="saw a and b"):
        paceline.dry_run(job, on="slurm")
    assert (os.environ["OLD"], os.environ.get("NEW")) == ("mine", None)
