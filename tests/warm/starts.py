"""Warm starts: `subprocess.Popen` forks Python programs from a template that has done their imports.

That goes for `-m paceline…`, `-m tests.…`, and code after `-c` that imports torch or transformers. A warm
process is still the child of whoever asked for it, with the command line, environment, folder, files, process
group and signal settings that it was given. Whatever a fork could not honour starts cold, and so does
everything where PACELINE_TESTS_COLD is set.
"""

import atexit
import ctypes
import inspect
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import warnings
from contextlib import contextmanager
from pathlib import Path

import psutil

COLD = "PACELINE_TESTS_COLD"
TITLE = "warm-template"
TITLE_BYTES = 4096
"""The room in a template's command line, over which a fork writes its own."""

_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "MALLOC_", "TZ", "HOME", "XDG_")
_READ_AT_IMPORT = ("ATEN_", "CUDA_", "FSSPEC_", "HF_", "MKL_", "NUMBA_", "PYTORCH_", "TORCH", "TRANSFORMERS_")
_READ_BY_THE_FORK = ("PYTHONPATH", "PYTHONUNBUFFERED", "TORCHINDUCTOR_CACHE_DIR")
_COLD_OPTIONS = ("executable", "preexec_fn", "shell", "uid", "gid", "gids")
_WARM_PROGRAMS = {"-m": r"^(paceline|tests\.)", "-c": r"\bimport [\w ,.]*\btorch\b|\bfrom transformers\b"}
_PR_SET_CHILD_SUBREAPER = 36
_SOURCE = os.pathsep.join(str(Path(__file__).parents[2] / name) for name in ("shared", "services"))
"""This checkout's, also where the environment has another one installed, as beside a git worktree."""

_start_cold = subprocess.Popen._execute_child
_signature = inspect.signature(_start_cold)


class Template:
    """The link to a template, which is a child of this process. It ends when the link closes."""

    def __init__(self, link=None, pid=None):
        self._link, self._pid = link, pid
        self._owner = os.getpid()
        self._settled = _settled(os.environ)
        self._environment = os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": _SOURCE}
        self._lock = threading.Lock()

    def install(self):
        """From now on, this process starts its children warm."""

        def execute_child(popen, *arguments):
            options = _signature.bind(popen, *arguments).arguments
            if not (request := self._request(options)):
                return _start_cold(popen, *arguments)
            popen.pid, popen._child_created = self._fork(request), True
            ends = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
            return popen._close_pipe_fds(*(options[end] for end in ends))

        subprocess.Popen._execute_child = execute_child
        atexit.register(self._close)

    def _request(self, options):
        """What a fork needs to know, or None if the process must start cold."""
        if not isinstance(options["args"], list | tuple) or any(options[name] for name in _COLD_OPTIONS):
            return None
        command = [os.fsdecode(word) for word in options["args"]]
        given = os.environ if options["env"] is None else options["env"]
        environment = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
        folder = Path(options["cwd"] or ".").absolute()
        if not (
            os.getpid() == self._owner
            and not (os.environ.get(COLD) or environment.get(COLD))
            and _can_be_forked(command)
            and folder.is_dir()
            and options["umask"] < 0
        ):
            return None
        if changed := sorted({name for name, _ in _settled(environment).items() ^ self._settled.items()}):
            warnings.warn(f"a cold start, for {', '.join(changed)}; mark the test `cold`", stacklevel=1)
            return None
        streams = enumerate(options[end] for end in ("p2cread", "c2pwrite", "errwrite"))
        files = {number: number if end < 0 else end for number, end in streams}
        group = options["process_group"]
        return {
            "command": command,
            "environment": environment,
            "folder": str(folder),
            "files": list((files | {number: number for number in options["pass_fds"]}).items()),
            "is_new_session": options["start_new_session"],
            "group": os.getpgrp() if group < 0 else group,
            "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, ())),
            "ignored": [each for each in signal.valid_signals() if signal.getsignal(each) == signal.SIG_IGN],
        }

    def _fork(self, request):
        """Returns the pid, once the process is our child and is set up."""
        reader, writer = os.pipe()
        with os.fdopen(reader) as answer, self._lock, _adopting_orphans():
            try:
                self._link = self._link or self._start()
                files = [writer, *(ours for _, ours in request["files"])]
                socket.send_fds(self._link, [json.dumps(request).encode()], files)
            finally:
                os.close(writer)
            said = answer.read()
        if not said.isdecimal():
            raise OSError(f"a warm start failed; {COLD}=1 turns them off. {said}")
        return int(said)

    def _start(self):
        ours, theirs = new_link()
        with theirs:
            self._process = subprocess.Popen(  # Its length alone makes this a cold start.
                [sys.executable, "-m", "tests.warm.template", str(theirs.fileno()), " " * TITLE_BYTES],
                cwd=Path(__file__).parents[2],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._pid = self._process.pid
        return ours

    def _close(self):
        if self._link and os.getpid() == self._owner:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def new_link():
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def is_template(process):
    try:
        return process.cmdline()[:1] == [TITLE]
    except psutil.NoSuchProcess:
        return False


def program_of(command):
    """The flag -m or -c, the module or the code, and its arguments."""
    return command[2:] if command[1:2] == ["-P"] else command[1:]


def _can_be_forked(command):
    flag, program, *_ = *program_of(command), "", ""
    is_warm = (
        command[0] == sys.executable and flag in _WARM_PROGRAMS and re.search(_WARM_PROGRAMS[flag], program)
    )
    return is_warm and len(os.fsencode(" ".join(command))) < TITLE_BYTES


def _settled(environment):
    """The variables that a template has acted on already, so that a fork cannot change them."""
    return {"PYTHONHASHSEED": "0"} | {
        name: value
        for name, value in environment.items()
        if name.startswith(_READ_AT_START + _READ_AT_IMPORT) and name not in _READ_BY_THE_FORK
    }


@contextmanager
def _adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
