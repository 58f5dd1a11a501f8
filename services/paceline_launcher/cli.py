"""The `paceline` command. A subcommand's module is imported only when it runs, so that all start quickly."""

import json
import signal
import sys
from contextlib import suppress

from paceline.base.errors import InputError
from paceline.launch.model_commands.cli_flags import model_commands
from paceline.service.command import new_app, run_app
from paceline_launcher.commands.trainer_tools import run_trainer_tool

app = new_app("paceline", "Trains PyTorch models on processes that come and go, to the same weights.")
bus = app.command(new_app("bus", "Feeds or watches one service by hand, as JSON lines."))


def _add(target: str, summary: str) -> None:
    """`target` is MODULE:FUNCTION in `commands`. The help lists the commands in the order of these calls."""
    app.command(f"paceline_launcher.commands.{target}", help=summary, sort_key=len(list(app)))


_add("demo:demo", "Train a small language model on Python's own documentation, and print a sample.")
_add("run:run", "Run a job. Ctrl-C writes a checkpoint and exits; run it again, and it resumes.")
_add("sweep:sweep", "Run a job for each combination of settings, and compare them. Run it again to resume.")
_add(
    "join:join",
    "Add this machine's GPUs, or its cores, to a job that `paceline run --listen` runs on another.",
)
_add("status:status", "Show a run's state, step and members.")
_add("control:logs", "Print the logs of a run's processes, merged by time.")
_add("control:stop", "Write a checkpoint and end a running job.")
_add("control:scale", "Add or remove processes while a job runs.")
_add(
    "init:init", "Write a commented job file, with a recipe for `custom`, or for `script` a training script."
)
for command in model_commands(run_trainer_tool):
    app.command(command, sort_key=len(list(app)))
_add("replay:replay", "Show a step's batches: each one's loss, gradient norm and records.")
_add("fork:fork", "Start a run that equals another up to a step, and then goes its own way.")
_add("verify:verify", "Make a run's steps again, and compare the bits. It exits with 1 if they differ.")
_add("track:track", "Send a run's metrics to Weights & Biases or MLflow, as far as they lack them.")
_add("dashboard:dashboard", "Show runs from their folders, and compare their curves.")
_add(
    "trace:trace", "Write a run's latest steps, with all services on one timeline, in Chrome's trace format."
)
_add(
    "doctor:doctor",
    "Check Redis, the network, shared memory, the GPU and a back end, and say how to mend each.",
)
_add("join:node", "Run one node's part of a job. It is what `paceline run --on` has a scheduler start.")
bus.command(
    "paceline_launcher.commands.bus:send",
    help="Send each JSON line of standard input to a stream, such as a member's inbox.",
)
bus.command(
    "paceline_launcher.commands.bus:tail",
    help="Print a stream's messages as JSON lines, from its oldest on, and leave them in place.",
)


def _with_script_arguments(words: list[str]) -> list[str]:
    """In `run SCRIPT -- ARGS`, the arguments become one setting. The parser would take each for a setting."""
    end = words.index("--") if "--" in words else 0
    job = next((each for each in words[:end] if each.endswith((".py", ".toml")) and "=" not in each), None)
    if words[:1] != ["run"] or not job:
        return words
    from paceline.config.load import names_script

    with suppress(InputError):  # `run` reports it.
        if not names_script(job):
            return words
    return [*words[:end], f"arguments={json.dumps(words[end + 1 :], ensure_ascii=False)}"]


def main() -> None:
    try:
        sys.argv[1:] = _with_script_arguments(sys.argv[1:])
        run_app(app)
    except KeyboardInterrupt:  # While a subcommand's module was being imported.
        sys.exit(128 + signal.SIGINT)
