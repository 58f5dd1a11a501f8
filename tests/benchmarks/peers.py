"""Where peers live and run. They are installed into the user's cache, and never become dependencies."""

import json
import subprocess
import sys
import venv


def own_python(name, packages):
    """The interpreter of a virtual environment that holds these packages, made at the first call."""
    from paceline.launch.redis_binary import cache_folder  # Peers import this module, and have no Paceline.

    home = cache_folder() / f"bench-{name}"
    python, installed = home / "bin" / "python", home / "installed.json"
    if not installed.exists() or json.loads(installed.read_text()) != packages:
        print(f"Installing {packages[0]} into {home}", file=sys.stderr)
        venv.create(home, clear=True, with_pip=True)
        subprocess.run(
            [python, "-m", "pip", "install", "-q", "--disable-pip-version-check", *packages], check=True
        )
        installed.write_text(json.dumps(packages))
    return python


def own_package(package):
    """A folder for `sys.path` that holds a peer whose dependencies Paceline's tests have too."""
    from paceline.launch.redis_binary import cache_folder

    if not (home := cache_folder() / f"bench-{package}").exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", home, package], check=True
        )
    return home


def isolated(command):
    """The command in a network namespace that has only `lo`, for peers that listen beyond loopback."""
    setup = 'ip link set lo up && hostname localhost && exec "$@"'
    return ["unshare", "--map-root-user", "--net", "--uts", "sh", "-c", setup, "sh", *command]
