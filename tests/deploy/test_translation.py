"""From a job to what a scheduler is given, and back from what it says. No scheduler is asked."""

import os
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import paceline
from paceline.checkpoint.run_folder import Summary
from paceline.config.launch import LaunchConfig
from paceline.config.load import load_any_job, load_job
from paceline.config.train import TrainConfig
from paceline.launch.backends import slurm
from paceline.launch.backends.base import SchedulerReport
from paceline.launch.logs import unseen
from paceline.launch.nodes import secret
from paceline.launch.nodes.job_bundle import JobBundle, as_variable
from paceline.launch.nodes.placement import share_of, spares_warning
from paceline.launch.scheduling.scheduled_run import ending_of
from tests.deploy.samples import AWKWARD, SECRET, write_launch


def test_the_code_that_a_job_imports_travels_byte_for_byte(tmp_path):
    job = write_launch(tmp_path / "job", {"files": ["*.json"]})
    files = {
        "job/recipes.py": "import os, helper\r\ndef later():\r\n    from layers.big import Block\r\n",
        "job/helper.py": f"import recipes\nNOTE = {AWKWARD!r}\n",
        "job/layers/big.py": "from . import small\n",
        "job/layers/small.py": "not python (",
        "job/words.json": '"""\\',
        "rules/sign.py": "import steps\n",
        "rules/steps.py": "",
    }
    for name, text in (files | {"job/unused.py": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    loaded = load_job(job, ["tables.items.optimizer=../rules/sign.py:Sign"])
    text = JobBundle.of(loaded).dump()
    for variable in (as_variable(text), as_variable(text, pack=True)):
        bundle = JobBundle.load(variable)
        assert bundle.job.model_dump() == loaded.model_dump()
        assert bundle.files == {str(tmp_path / name): text for name, text in files.items()}
    there = bundle.unpack(tmp_path / "there")
    assert there.model.recipe_file.read_bytes() == files["job/recipes.py"].encode()
    assert there.rule_files == [f"{tmp_path}/there{tmp_path}/rules/sign.py:Sign"]
    assert there.fingerprint() == loaded.fingerprint()


def test_a_script_finds_the_files_that_travel_with_it(tmp_path):
    (tmp_path / "train.py").touch()
    (tmp_path / "rates.yaml").write_text("lr: 1")
    (tmp_path / "job.toml").write_text('script = "train.py"\nlaunch.files = ["rates.yaml"]')
    bundle = JobBundle.of(load_any_job(tmp_path / "job.toml"))
    assert bundle.unpack(tmp_path / "here").working_folder == str(tmp_path)
    (tmp_path / "rates.yaml").unlink()
    assert Path(bundle.unpack(tmp_path / "there").working_folder, "rates.yaml").read_text() == "lr: 1"


def test_bundles_that_cannot_travel(job):
    bundle = JobBundle.of(load_job(job))
    with pytest.raises(paceline.InputError, match="not an absolute path"):
        JobBundle.load(replace(bundle, files={"/a/../../b.py": ""}).dump())
    with pytest.raises(paceline.InputError, match="newer Paceline"):
        JobBundle.load(bundle.dump().replace("format = 1", "format = 2"))
    with pytest.raises(paceline.InputError, match="can travel with it"):
        as_variable(os.urandom(200_000).hex())
    with pytest.raises(paceline.InputError, match="no file matches"):
        JobBundle.of(load_job(job, ['launch.files=["*.nothing"]']))


@pytest.mark.parametrize("nodes", [1, 2, 3, 7])
def test_every_replica_has_one_node(nodes):
    replicas = {"coordinator": 2, "loader": 1, "params": 3, "trainer": 5}
    shares = [share_of(replicas, rank, nodes) for rank in range(nodes)]
    assert {service: sum(share[service] for share in shares) for service in replicas} == replicas
    assert (shares[0]["coordinator"], shares[0]["trainer"]) == (2, 5 // nodes)


def test_slurms_dry_run_is_a_command_that_keeps_text_as_text(tmp_path):
    sizes = {"trainer": {"gpus": 1, "cpus": 4, "memory": "8G"}}
    launch = {"env": {"NOTE": AWKWARD}, "slurm": {"nodes": 2, "account": AWKWARD}, **sizes}
    shown = paceline.dry_run(write_launch(tmp_path, launch, replicas={"trainer": 4}), on="slurm")
    tools = {
        "sbatch": 'printf "%s\\0" "$@" > arguments; exec sh',
        "scontrol": "",
        "squeue": "",
        "srun": 'printf %s "$NOTE"',
    }
    for name, line in tools.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}"}
    assert subprocess.check_output(["sh", "-c", shown], cwd=tmp_path, env=environment, text=True) == AWKWARD
    asked = set((tmp_path / "arguments").read_text().split("\0"))
    assert {f"--account={AWKWARD}", "--requeue", "--gres=gpu:2", "--cpus-per-task=9", "--mem=16384M"} <= asked
    assert SECRET not in shown
    assert not (tmp_path / "owned").exists()


def test_kubernetes_dry_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", "a-hub-token")
    launch = {"mounts": [f"claim:{tmp_path}"], "env": {"NOTE": AWKWARD}, "secrets": ["HF_TOKEN"]}
    job = write_launch(tmp_path, launch, out="r" * 100)
    hidden, settings, _, *jobs = yaml.safe_load_all(paceline.dry_run(job, on="kubernetes"))
    assert hidden["data"] == {"HF_TOKEN": "<hidden>", "PACELINE_SECRET": "<hidden>"}
    assert settings["data"]["NOTE"] == AWKWARD
    assert jobs[-1]["metadata"]["name"].endswith("-coordinator")
    assert max(len(each["metadata"]["name"]) for each in jobs) <= 57
    with pytest.raises(paceline.InputError, match=r'the coordinator writes to .* remove ":ro"'):
        paceline.dry_run(job, f'launch.mounts=["claim:{tmp_path}:ro"]', on="kubernetes")
    with pytest.raises(paceline.InputError, match="out: on kubernetes, the coordinator would not see"):
        paceline.dry_run(job, "launch.mounts=[]", on="kubernetes")


def test_what_kubernetes_keeps_retries_and_pulls(tmp_path):
    launch = {"mounts": [str(tmp_path)], "trainer": {"image": "registry.example/mine"}}
    shown = paceline.dry_run(write_launch(tmp_path, launch, replicas={"trainer": 3}), on="kubernetes")
    *others, head = (each["spec"] for each in yaml.safe_load_all(shown) if each["kind"] == "Job")
    assert [each.get("ttlSecondsAfterFinished") for each in (*others, head)] == [None] * 4 + [300]
    pulls = [each["template"]["spec"]["containers"][0].get("imagePullPolicy") for each in (others[-1], head)]
    assert (others[-1]["backoffLimit"], head["backoffLimit"], pulls) == (60, 20, [None, "IfNotPresent"])


def test_a_node_runs_in_the_images_that_have_no_torch():
    code = "import sys, paceline_launcher.commands.join; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "numba"} & set(loaded)


def test_the_plain_manifests_are_what_the_code_makes(pytestconfig):
    folder = pytestconfig.rootpath / "deploy/kubernetes"
    render = runpy.run_path(str(folder / "render.py"))["render"]
    assert render(folder / "job.toml") == (folder / "paceline.yaml").read_text()


@pytest.mark.parametrize(
    ("scheduler", "summary", "is_stopping", "expected"),
    [
        ("succeeded", "stopped", False, ("stopped", 143)),
        ("failed", "stopped", False, ("stopped", 143)),
        ("failed", "stopped", True, ("stopped", 0)),
        ("failed", "succeeded", True, ("succeeded", 0)),
        (None, "succeeded", False, ("succeeded", 0)),
        ("succeeded", "failed", False, ("failed", 2)),
        ("failed", None, False, ("failed", 1)),
        ("failed", None, True, ("stopped", 0)),
        (None, None, False, ("stopped", 143)),
    ],
)
def test_the_summary_says_how_a_job_ended(scheduler, summary, is_stopping, expected):
    own = summary and Summary(state=summary, exit_status=2 * (summary == "failed"))
    assert ending_of(scheduler and SchedulerReport(scheduler), own, is_stopping)[::2] == expected


@pytest.mark.parametrize(
    ("before", "now", "new"),
    [("", "ab", "ab"), ("ab", "abc", "c"), ("abc", "bcde", "de"), ("ab", "xy", "xy")],
)
def test_a_window_of_a_log_gives_each_line_once(before, now, new):
    assert unseen(list(before), list(now)) == list(new)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"mounts": ["./data:/data"]}, "is not a mount"),
        ({"image": "--privileged"}, "is not an image"),
        ({"env": {"A; touch b": "c"}}, "not the name of an environment variable"),
        ({"env": {"HF_TOKEN": "a-hub-token"}}, r'secrets = \["HF_TOKEN"\]$'),
        *(
            ({"env": {name: "x"}}, "would be saved")
            for name in ("API_KEY", "PGPASSWORD", "wandb_apikey", "MYSQL_PWD", "DB_PASS", "REDISCLI_AUTH")
        ),
        ({"env": {"DATABASE": "postgres://me:word@db/x"}}, "would be saved"),
        *(
            ({"slurm": {"options": [option]}}, "could not start and follow")
            for option in ("--job-name=a", "--clusters=b", "--array=1-2", "--arr=1", "--wait")
        ),
        ({"trainer": {"memory": "lots"}}, "is not a size"),
        ({"slurm": {"options": ["script.sh"]}}, "not a long option"),
        ({"dlc": {"ecs_spec": "ecs.c6.large", "gpus": 1}}, "names a whole machine"),
    ],
)
def test_wrong_settings(settings, error):
    with pytest.raises(paceline.InputError, match=error):
        LaunchConfig.parse(settings)


def test_settings_that_only_look_wrong():
    names = ("TOKENIZERS_PARALLELISM", "MAX_TOKENS", "HF_TOKEN_PATH", "GOOGLE_APPLICATION_CREDENTIALS")
    env, options = dict.fromkeys(names, "http://host:80/a@b"), ["--wait-all-nodes=1", "--account=a"]
    config = LaunchConfig.parse({"env": env, "slurm": {"options": options}})
    assert (config.env, config.slurm.options) == (env, options)


def test_slurms_own_variables_cannot_hide_the_job(tmp_path, monkeypatch):
    (tmp_path / "squeue").write_text('#!/bin/sh\necho "${SQUEUE_PARTITION-all}"\n')
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SQUEUE_PARTITION", "mine")
    assert slurm.squeue() == "all\n"
    monkeypatch.setenv("SBATCH_CLUSTERS", "another")
    with pytest.raises(paceline.InputError, match="with SBATCH_CLUSTERS"):
        slurm.Slurm(LaunchConfig()).check()


def test_a_slurm_job_may_end_while_it_is_being_stopped(monkeypatch):
    def refuse(*_):
        raise paceline.InputError("scancel refused")

    answers = ["7|RUNNING|None", "7|COMPLETING|None", "7|RUNNING|None", "7|RUNNING|None"]
    monkeypatch.setattr(slurm, "squeue", lambda *_: answers.pop(0))
    monkeypatch.setattr(slurm, "scancel", refuse)
    scheduler, submission = slurm.Slurm(LaunchConfig()), SimpleNamespace(name="job")
    scheduler.interrupt(submission)
    with pytest.raises(paceline.InputError, match="refused"):
        scheduler.interrupt(submission)


@pytest.mark.parametrize("on", ["docker", "kubernetes", "slurm"])
def test_no_job_goes_without_gpus_in_silence(tmp_path, caplog, on):
    job = write_launch(tmp_path, {"mounts": [str(tmp_path)]})
    with pytest.raises(paceline.InputError, match="would get no GPU"):
        paceline.dry_run(job, "train.device=cuda", "launch.check=true", on=on)
    for choice in ("train.device=cpu", "launch.trainer.gpus=1"):
        paceline.dry_run(job, choice, on=on)
    assert "GPU" not in caplog.text
    paceline.dry_run(job, on=on)
    assert '"auto", but a trainer would get no GPU' in caplog.text


def test_the_manual_names_every_key(pytestconfig):
    page = "".join(
        (pytestconfig.rootpath / f"docs/{name}.md").read_text() for name in ("deployment", "schedulers")
    )
    for key, value in LaunchConfig().model_dump().items():
        assert f"`{key}`" in page or f"`[launch.{key}]`" in page, key
        assert all(f"`{inner}`" in page for inner in value) if isinstance(value, dict) else True, key


def test_a_secret_that_is_made_up_is_private_and_stays_the_same(tmp_path, monkeypatch):
    monkeypatch.delenv("PACELINE_SECRET")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert secret.secret_for("a") == secret.secret_for("a") != secret.secret_for("b")
    assert secret.secret_file("a").stat().st_mode & 0o777 == 0o600
    secret.forget_secret("a")
    assert secret.known_secret("a") is None


def test_no_trainer_is_a_spare_in_async_mode():
    assert "2 of the 6" in spares_warning(6, TrainConfig(steps=1))
    assert spares_warning(6, TrainConfig(steps=1, mode="async")) is None


def test_a_slurm_job_inherits_nothing_of_the_allocation_that_submits_it(tmp_path, monkeypatch):
    tools = {"sbatch": f"env > {tmp_path}/environment; echo 42", "squeue": "", "scontrol": "", "srun": ""}
    for name, line in tools.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name in ("SLURM_JOB_ID", "SLURM_CPU_BIND", "SLURM_MEM_PER_CPU", "SLURM_CONF"):
        monkeypatch.setenv(name, "7")
    paceline.submit(write_launch(tmp_path, {}), on="slurm")
    passed = (tmp_path / "environment").read_text().splitlines()
    assert [line for line in passed if line.startswith("SLURM_")] == ["SLURM_CONF=7"]
