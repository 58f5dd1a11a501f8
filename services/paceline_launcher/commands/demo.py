"""`paceline demo`: a small Llama learns the documentation that ships inside Python."""

import json
from pathlib import Path
from pydoc_data.topics import topics

from paceline.base.errors import InputError
from paceline.base.terminal import echo
from paceline.checkpoint.run_folder import RunFolder
from paceline.launch.service_commands import override
from paceline.storage.folder import open_folder
from paceline.storage.urls import anchor, is_url
from paceline_launcher.commands.init import template
from paceline_launcher.commands.run_local import run_job
from paceline_launcher.commands.trainer_tools import run_trainer_tool

_HELD_OUT_EVERY = 40
_PROMPT = "The class"


def demo(*overrides: str, out: str = "runs/demo") -> int:
    """
    Args:
        overrides: KEY=VALUE settings, such as train.steps=100.
        out: The run folder.
    """
    for key, _, value in (each.partition("=") for each in overrides):
        if key.strip() == "out":
            raise InputError(f"the demo takes its run folder as --out {value}")
    if is_url(out):
        raise InputError("the demo keeps its text in its run folder, so --out must be a path")
    out = anchor(out, Path.cwd())
    try:
        job = write_demo(Path(out, "demo"))
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}. Choose another --out.") from None
    status = run_job(job, [*overrides, override("out", out)])
    summary = RunFolder(out).read_summary()
    if not (summary and summary.state == "succeeded"):
        return status
    echo("\nA sample:\n")
    return run_trainer_tool("sample", out, prompt=_PROMPT, temperature=0.6)


def write_demo(path: Path) -> Path:
    blocks = (" ".join(block.split()) for topic in topics.values() for block in topic.split("\n\n"))
    # Many topics repeat each other's paragraphs, which would leak into the validation text.
    paragraphs = dict.fromkeys(filter(_is_prose, blocks))
    lines = [json.dumps({"text": paragraph}) + "\n" for paragraph in paragraphs]
    held_out = lines[::_HELD_OUT_EVERY]
    del lines[::_HELD_OUT_EVERY]
    folder = open_folder(str(path))
    files = {
        "python-docs.jsonl": "".join(lines),
        "python-docs-validation.jsonl": "".join(held_out),
        "job.toml": template("demo.toml"),
    }
    # A run keeps the text that it started with, whatever this Python's documentation says.
    is_run = RunFolder(str(path.parent)).is_run()
    for name, text in files.items():
        if (found := folder.read(name)) is None:
            folder.write(name, text.encode())
        elif found != text.encode() and not is_run:
            raise InputError(f"{folder.url(name)} exists, and is not the demo's; choose another --out")
    return path / "job.toml"


def _is_prose(block: str) -> bool:
    """From tables, grammars and underlined titles, a small model learns to print rows of dashes."""
    return block.endswith((".", ":")) and not any(mark in block for mark in ("|", "::=", ">>>"))
