"""What commands print and store: no secret of a URL, no terminal escape, and a word during a long wait."""

import base64

import pytest

from tests.data.servers import FileHandler, serving
from tests.system.harness import Run, paceline, write_job

ESCAPE = "\x1b]0;title\x07\x1b[2J"


class Guarded(FileHandler):
    """It wants `server.secret`, as a token or as a password."""

    def do_GET(self):
        login = base64.b64encode(f"me:{self.server.secret}".encode()).decode()
        if (
            self.path.endswith(f"token={self.server.secret}")
            or self.headers["Authorization"] == f"Basic {login}"
        ):
            super().do_GET()
        else:
            self.answer(403)


@pytest.mark.parametrize("url", ["http://{host}/a.txt?token={secret}", "http://me:{secret}@{host}/a.txt"])
def test_a_urls_secret_is_used_and_never_shown_or_stored_and_may_be_renewed(job, url):
    with serving(Guarded) as server:
        server.files["a.txt"] = (job.parent / "train-0.txt").read_bytes()
        host, server.secret = server.url.removeprefix("http://"), "hunter-1"
        first, second = (f"data.path={url.format(host=host, secret=f'hunter-{n}')}" for n in (1, 2))
        said = paceline("run", job, first, "train.steps=2")
        said += paceline("run", job, first, "out=other", "--on", "slurm", "--dry-run")
        said += paceline("run", job, second, "out=other", status=2)
        assert "status 403" in said
        server.secret = "hunter-2"
        said += paceline("run", job, second, "train.steps=4")
    assert "resuming from the checkpoint of step 2" in said
    assert "hunter" not in said
    stored = (path for path in (job.parent / "run").rglob("*") if path.is_file())
    assert not [path for path in stored if b"hunter" in path.read_bytes()]


def test_escapes_in_names_and_samples_are_spelt_out(tmp_path):
    job = write_job(tmp_path, 1, data={"path": "*.jsonl"}, model={"recipe": "loud.py:Loud"})
    (tmp_path / f"a{ESCAPE}.jsonl").write_text('{"text": "some words"}\n' * 99 + "{\n")
    sample = f"    def sample(self, model, **_):\n        return {ESCAPE!r}\n"
    (tmp_path / "loud.py").write_text(f"from recipes import Tiny\n\nclass Loud(Tiny):\n{sample}")
    run = tmp_path / f"run{ESCAPE}"
    for arguments, status in [
        (("run", job, f"out={run}"), 0),
        (("sample", run), 0),
        (("export", run), 0),
        (("eval", run, f"absent{ESCAPE}"), 2),
    ]:
        said = paceline(*arguments, status=status)
        assert r"\x1b[2J" in said
        assert "\x1b" not in said


def test_a_slow_source_is_named_while_the_launch_waits(tmp_path):
    body = "    def read(self, part):\n        time.sleep(3600)\n        yield 'late'\n"
    job = write_job(tmp_path, data={"path": "slow.py:Slow"})
    (tmp_path / "slow.py").write_text(f"import time, paceline\n\nclass Slow(paceline.Source):\n{body}")
    with Run(job) as run:
        run.until(lambda: "waiting for the first batch of the train data" in run.output, "a word")
        assert "slow.py:Slow" in run.output
