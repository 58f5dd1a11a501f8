"""A shard that others can reach: its secret, its TLS and the folder for its saves."""

import os
import sys
from dataclasses import replace

import pytest
import torch

import paceline
from paceline.base.address import Address
from paceline.base.errors import InputError
from paceline.bus.access import Access
from paceline.channel.listening_socket import listen
from paceline.client.params.url import url_of
from paceline.wire.messages.model import ShardFile
from paceline_params.standalone.allowed_folders import AllowedFolders
from paceline_params.standalone.save_manifest import MANIFEST, read_manifest
from tests.bus.servers import Servers, write_certificates
from tests.system.harness import running


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    """Its access, and its working folder."""
    folder = tmp_path_factory.mktemp("closed")
    (home := folder / "home").mkdir()
    with Servers(folder) as servers, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PACELINE_TLS", str(write_certificates(folder / "tls")))
        access = Access(servers.url(servers.start()), "default", "the secret")
        command = [sys.executable, "-m", "paceline_params", "serve", "--shard=0", "--shards=1"]
        with running(command, cwd=home, env=os.environ | access.environment()):
            yield access, home


@pytest.fixture(scope="module")
def own_client(shard):
    with paceline.ParamClient(url_of(shard[0]), transport="tcp", connect_timeout=120) as client:
        client.create_sparse_table("items", dim=16, optimizer="sgd", lr=1.0).result()
        yield client


@pytest.mark.parametrize("count", [1, 100_000])
def test_rows_travel_over_tls(own_client, count):
    keys = torch.arange(count) + count
    before = own_client.pull_sparse("items", keys).result()
    own_client.push_sparse_gradient("items", keys, gradients := torch.rand(count, 16)).result()
    torch.testing.assert_close(own_client.pull_sparse("items", keys).result(), before - gradients)


@pytest.mark.parametrize("transport", ["auto", "tcp", "bus"])
@pytest.mark.parametrize("secret", ["another", None])
def test_a_wrong_secret_gets_nothing(shard, own_client, transport, secret):
    with pytest.raises(InputError, match="another secret"):
        paceline.ParamClient(url_of(replace(shard[0], secret=secret)), transport=transport)


def test_a_client_without_tls_does_not_take_to_the_bus(shard, own_client, monkeypatch):
    monkeypatch.delenv("PACELINE_TLS")
    with pytest.raises(InputError, match="uses TLS"):
        paceline.ParamClient(url_of(shard[0]))


def test_saves_and_loads_stay_in_the_shards_folder(shard, own_client):
    _, home = shard
    own_client.load(own_client.save(home / "day/1").result()).result()
    (home / "day/1").rename(outside := home.with_name("home-too"))
    (home / "link").symlink_to(outside)
    before = sorted(outside.iterdir())
    for folder in (outside, home / "link", home / "link/new", f"file://{home}/../home-too", "memory://x"):
        for call in (own_client.save, own_client.load):
            with pytest.raises(InputError, match=f"is outside {home}.*--saves"):
                call(folder).result()
    assert sorted(outside.iterdir()) == before


def test_a_save_may_name_no_file_elsewhere(shard, own_client):
    _, home = shard
    folder = own_client.save(home / "edited").result()
    (kept := home.with_name("kept")).touch()
    edited = read_manifest(folder).model_copy(update={"files": (ShardFile(name="../../kept", extents=()),)})
    (home / "edited" / MANIFEST).write_bytes(edited.dump())
    for call in (own_client.save, own_client.load):
        with pytest.raises(InputError, match="no shard's file"):
            call(folder).result()
    assert kept.exists()


def test_allowed_folders(monkeypatch):
    bucket = AllowedFolders.choose("s3://bucket/saves/", is_private=True)
    bucket.check("s3://bucket/saves", "s3://bucket/saves/day/1")
    for folder in ("s3://bucket/saves2", "s3://bucket/saves/../x", "s3://bucket/saves/a::file:///", "/tmp"):
        with pytest.raises(InputError, match="outside"):
            bucket.check(folder)
    AllowedFolders.choose(None, is_private=True).check("/anywhere")
    monkeypatch.chdir("/")
    with pytest.raises(InputError, match="give --saves"):
        AllowedFolders.choose(None, is_private=False)


def test_nothing_listens_beyond_loopback_without_a_secret():
    with pytest.raises(InputError, match="needs a secret"):
        listen(Address("0.0.0.0"), None)
