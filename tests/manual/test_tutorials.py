"""Follows each tutorial, block by block. One that starts with a file's name, as a comment, is that file."""

import ast
import os
import random
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.manual.test_snippets import snippet
from tests.ports import free_port
from tests.recipes.samples import (
    write_chats,
    write_clicks,
    write_encoder,
    write_pictures,
    write_preferences,
    write_pretrained,
    write_reviews,
)
from tests.system.harness import DEADLINE_SECONDS, Results, running, write_text

TUTORIALS = Path(__file__).parents[2] / "docs/tutorials"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def follow(name, background=None):
    """What each command or snippet printed. A command that ends in & lasts as long as `background`."""
    printed = []
    page = (TUTORIALS / name).read_text().replace(":8000", f":{free_port()}")
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if file := re.match(r"# (\S+\.\w+)\n", block):
            Path(file[1]).write_text(block)
        elif language == "python":
            printed.append(python("-c", block))
        elif language == "sh":
            for program, *arguments in map(shlex.split, block.splitlines()):
                if program == "python":
                    printed.append(python(*arguments))
                    continue
                service = program.partition("-")[2] or "launcher"
                command = "-m", f"paceline_{service}", *arguments
                if arguments[-1] == "&":
                    background.enter_context(running([sys.executable, *command[:-1]]))
                else:
                    printed.append(python(*command))
    return printed


def python(*arguments):
    done = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=DEADLINE_SECONDS
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_script():
    alone, together, _ = follow("script.md")
    assert alone.startswith("best loss 0.0") and alone in together
    assert Results(Path("runs/train").absolute()).summary["weights_sha256"] in together


def test_the_readmes_kill():
    """On the tutorial's script, which waits in its fifth step until the kill."""
    wait = '    while step.number == 5 and os.path.exists("hold"):\n        time.sleep(0.05)\n'
    script = snippet("docs/tutorials/script.md", "# train.py").replace("epochs=10", "epochs=1")
    script = script.replace("    optimizer.step()\n", wait + "    optimizer.step()\n")
    Path("train.py").write_text("import os, time\n" + script)
    alone, start, kill, logs, compare = snippet("README.md", "trainer-0", "sh").splitlines()
    shell(alone)
    Path("hold").touch()
    with ExitStack() as cleanup:
        cleanup.callback(subprocess.run, [sys.executable, "-m", "paceline_launcher", "stop", "runs/rough"])
        cleanup.callback(Path("hold").unlink, missing_ok=True)
        python("-m", "paceline_launcher", *shlex.split(start, comments=True)[1:])  # Warm, unlike the shell's.
        shell(kill)
        Path("hold").unlink()
        assert "trainer-0 was killed by SIGKILL" in shell(logs)
        calm, rough = re.findall("[0-9a-f]{64}", shell(compare))
    assert calm == rough


def shell(line):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return subprocess.check_output(line, shell=True, text=True, env=environment, timeout=DEADLINE_SECONDS)


def test_text():
    Path("corpus").mkdir()
    write_text(Path("corpus/words.txt"), 120, 0)
    records, *_, generated = follow("text.md")
    assert len(records.splitlines()) == 120
    assert Results(Path("runs/text").absolute()).metrics[-1]["epoch"] == 1
    assert "'generated_text': " in generated


def test_tables():
    write_clicks(Path("clicks.csv"), 3000)
    write_clicks(Path("tomorrow.csv"), 300, seed=1)
    _, _, predicted, *_, delta = follow("tables.md")
    assert [0 < float(line) < 1 for line in predicted.splitlines()] == [True] * 300
    assert Results(Path("runs/day-2").absolute()).summary["state"] == "succeeded"
    assert list(Path("runs/day-2").glob("exports/**/*.safetensors")), delta


def test_images():
    write_pictures(Path("photos"), 60)
    *_, predicted = follow("images.md")
    assert len(predicted.splitlines()) == 60
    assert Path("sheet.png").exists()


def test_fine_tuning():
    """Folders with the names of the hub's models stand in for them."""
    write_pretrained(Path("HuggingFaceTB/SmolLM2-135M-Instruct"), positions=512)
    write_encoder(Path("distilbert/distilbert-base-uncased"))
    write_chats(Path("chats.jsonl"), 200)
    write_preferences(Path("preferences.jsonl"), 40)
    labels = write_reviews(Path("reviews.csv"), 60)
    write_pictures(Path("photos"), 60)
    captions = (f"{number % 3}/{number}.png,{['red', 'green', 'blue'][number % 3]}\n" for number in range(60))
    Path("photos/metadata.csv").write_text("file_name,caption\n" + "".join(captions))
    _, _, table, predicted, _ = follow("fine-tuning.md")
    assert Path("runs/aligned/model/adapter/adapter_config.json").exists()
    assert [line.split()[:2] for line in table.splitlines()[-2:]] == [
        ["5e-5", "succeeded"],
        ["2e-4", "succeeded"],
    ]
    assert len(predicted.split()) == 60 and set(predicted.split()) <= set(labels)
    assert 0 <= Results(Path("runs/matcher").absolute()).metrics[-1]["matched"] <= 1


def follow_stream(ratings):
    """The server's answer, the predictions for all ratings, and the run."""
    Path("ratings.csv").write_text(ratings)
    with ExitStack() as background:
        background.callback(
            subprocess.run, [sys.executable, "-m", "paceline_launcher", "stop", "runs/movies"]
        )
        _, _, answer, _, predicted = follow("stream.md", background)
    return (
        ast.literal_eval(answer),
        list(map(float, predicted.split())),
        Results(Path("runs/movies").absolute()),
    )


def test_stream(redis_url, monkeypatch):
    """On ratings in the form of MovieLens. `make bench` follows it on the real ones."""
    monkeypatch.setenv("PACELINE_REDIS_URL", redis_url)
    rng = random.Random(0)
    pairs = [(rng.randrange(400, 430), rng.randrange(1780, 1800)) for _ in range(8192)]
    rows = (f"{user % 3 + movie % 4 >= 2:d},{user},{movie},Action|Crime\n" for user, movie in pairs)
    answer, predicted, run = follow_stream("liked,user,movie,genres\n" + "".join(rows))
    assert answer["predictions"][0] > 0.5 and len(predicted) == 8192
    assert run.metrics[-1]["auc"] > 0.9
