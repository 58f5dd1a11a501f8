"""The installer is a stand-in here, so that no test downloads a server. `make redis` runs a real one."""

import pytest

from paceline import LocalCluster, ParamClient
from paceline.base.errors import InputError
from paceline.launch.redis_binary import find_server


@pytest.fixture
def programs(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def add(name, script):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
        return tmp_path / "bin" / name

    return add


def test_valkey_stands_in_for_a_redis_that_is_too_old(programs):
    programs("redis-server", "echo Redis server v=6.2.1")
    valkey = programs("valkey-server", "echo Valkey server v=9.1.0")
    assert find_server() == valkey


def test_a_server_is_installed_once_into_the_cache(programs, tmp_path, capsys):
    server = programs("package", "echo Redis server v=8.0.0")
    programs("conda", f'echo "$@" >> {tmp_path}/calls; mkdir -p "$5/bin"; cp {server} "$5/bin/redis-server"')
    assert find_server() == find_server() == tmp_path / "cache/paceline/redis/bin/redis-server"
    (call,) = (tmp_path / "calls").read_text().splitlines()
    assert "--override-channels --channel conda-forge" in call
    assert "has no redis-server" in capsys.readouterr().err


def test_a_cache_that_cannot_be_written(programs, tmp_path):
    programs("conda", "exit 1")
    (tmp_path / "cache").touch()
    with pytest.raises(InputError, match=r"cannot write to .*cache/paceline: .* XDG_CACHE_HOME"):
        find_server()


def test_failing_all_it_prints_the_command_to_run(programs):
    with pytest.raises(InputError, match=r"run:\n    .* install (redis|valkey)"):
        find_server()
    programs("mamba", "echo no network; exit 1")
    with pytest.raises(InputError, match=r"mamba could not install one:\nno network\n(?s:.*) install "):
        find_server()


@pytest.mark.cold
def test_the_private_server_starts_under_a_locale_that_is_not_installed(monkeypatch):
    for name in ("LANG", "LC_ALL"):
        monkeypatch.setenv(name, "xx_YY.UTF-8")
    with LocalCluster() as cluster, ParamClient(cluster.url) as client:
        assert client.num_servers == 1
