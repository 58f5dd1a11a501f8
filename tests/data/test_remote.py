"""Files over HTTP and S3 give the batches of local ones."""

import base64
import gzip
import logging
import socket
import ssl
from contextlib import suppress
from types import SimpleNamespace

import fsspec
import pytest
import trustme
from fsspec.spec import AbstractBufferedFile

from paceline.base.errors import InputError, JobError
from paceline.base.url_secrets import URL_SECRETS, conceal
from paceline.data.listing.list_files import check_unchanged, list_files
from paceline.storage import remote
from paceline.storage.files import open_file, size_of
from paceline.storage.folder import open_folder
from paceline.storage.http import HttpFile
from tests.data.samples import as_csv, as_jsonl, as_parquet, documents, plain, read, run, settings, write
from tests.data.servers import FileHandler, serving

TEXTS = documents(1500)
FILES = {
    "a b.jsonl": as_jsonl(TEXTS),
    "a.csv.gz": gzip.compress(as_csv(TEXTS), compresslevel=0),
    "a.parquet": as_parquet(TEXTS, 500),
}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(remote, "TRIES", 4)
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0)
    with serving() as server:
        server.files.update(FILES)
        yield server


def batches(path, **options):
    return [(cursor, plain(batch)) for cursor, batch in run(settings(path=path, buffer_size=300), **options)]


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", FILES)
def test_http_gives_the_batches_of_a_local_file_and_resumes(server, tmp_path, name, ranges):
    server.ranges = ranges
    expected = batches(write(tmp_path / name, FILES[name]))
    assert batches(f"{server.url}/{name}") == expected
    assert batches(f"{server.url}/{name}", cursor=expected[7][0]) == expected[8:]


def test_a_server_that_tells_no_length_is_streamed(server):
    server.ranges = server.lengths = False
    assert read(f"{server.url}/a b.jsonl?signature=a,b") == TEXTS


@pytest.mark.parametrize("ranges", [True, False])
def test_dropped_connections_and_busy_answers_are_retried(server, ranges):
    server.ranges = ranges
    server.faults = ["busy", "drop", None] * 30
    assert read(f"{server.url}/a.csv.gz") == TEXTS
    assert len(server.faults) <= 90 - 6


def test_a_missing_file_and_a_server_that_stays_down_are_errors(server):
    with pytest.raises(InputError, match=r"absent\.txt answers with HTTP status 404"):
        read(f"{server.url}/absent.txt")
    server.faults = ["busy"] * 4
    with pytest.raises(InputError, match=r"cannot read .*a\.parquet, after 4 tries"):
        read(f"{server.url}/a.parquet")
    server.faults = [None] + ["busy"] * 4
    with pytest.raises(JobError, match=r"cannot read .*a\.parquet, after 4 tries"):
        read(f"{server.url}/a.parquet")


def test_the_first_batch_needs_only_the_start_of_a_large_file(server):
    server.files["large.jsonl.gz"] = gzip.compress(as_jsonl(TEXTS) * 100, compresslevel=0)
    batches(f"{server.url}/large.jsonl.gz", most=1)
    assert server.bytes_sent < len(server.files["large.jsonl.gz"]) / 10


def test_cache_dir_keeps_a_file_and_a_change_is_noticed_without_it(server, tmp_path):
    url = f"{server.url}/a b.jsonl"
    listing = list_files(settings(path=url), "train")
    assert read(url, cache_dir=tmp_path) == TEXTS
    server.files["a b.jsonl"] = FILES["a b.jsonl"].upper()
    with pytest.raises(InputError, match="has other contents"):
        check_unchanged(listing, settings(path=url))
    server.files.clear()
    assert read(url, cache_dir=tmp_path) == TEXTS
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [FILES["a b.jsonl"]]


def test_s3_folders_and_globs(monkeypatch):
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        monkeypatch.setitem(
            fsspec.config.conf, "s3", {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint}
        )
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        s3 = fsspec.filesystem("s3")
        s3.mkdir("texts")
        s3.pipe({f"texts/set/{name}": data for name, data in {**FILES, "README.md": b"no"}.items()})
        assert read("s3://texts/set") == TEXTS * 3
        assert read("s3://texts/set/*.gz,s3://texts/set/a.parquet") == TEXTS * 2
        with pytest.raises(InputError, match="no file matches s3://texts/other"):
            read("s3://texts/other")
    finally:
        server.stop()


@pytest.mark.parametrize("header", [{"Retry-After": "41"}, {"RateLimit": '"resolvers";r=0;t=41'}])
def test_a_server_is_left_alone_for_as_long_as_it_asks(server, monkeypatch, header):
    pauses, server.faults = [], [header]
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=pauses.append))
    assert read(f"{server.url}/a b.jsonl") == TEXTS
    assert pauses == [41]


class Redirecting(FileHandler):
    def do_GET(self):
        self.server.tokens.append(self.headers.get("Authorization"))
        self.answer(302, Location=self.server.target)


def test_a_login_goes_only_to_its_own_server_and_no_log_shows_a_secret(server, monkeypatch, caplog):
    monkeypatch.setenv(URL_SECRETS, "")
    caplog.set_level(logging.DEBUG)
    server.faults = ["busy", "drop"]
    with serving(Redirecting) as front:
        front.target = f"{server.url}/a.parquet?token=hunter2"
        url = conceal(front.url.replace("//", "//me:h%C3%BCnter2@") + "/data?token=hunter2")
        with open_file(url) as file:
            assert file.read() == FILES["a.parquet"]
    assert set(front.tokens) == {f"Basic {base64.b64encode('me:hünter2'.encode()).decode()}"}
    assert set(server.tokens) == {None}
    assert "trying again" in caplog.text and "nter2" not in caplog.text


def test_a_remembered_redirect_is_renewed_once_it_has_expired(server):
    with serving(Redirecting) as front:
        front.target = f"{server.url}/a.parquet"
        redirects = {front.url: f"{server.url}/expired"}
        for _ in range(2):
            with HttpFile(front.url, None, redirects=redirects) as file:
                assert file.read(4) == b"PAR1"
    assert (redirects, len(front.tokens)) == ({front.url: front.target}, 1)


def test_endless_redirects_are_an_error():
    with serving(Redirecting) as front:
        front.target = "/again"
        with pytest.raises(InputError, match="HTTP status 302"):
            size_of(f"{front.url}/again")


def test_the_proxy_of_the_environment_is_used_unless_the_host_is_exempt(server, monkeypatch):
    class Proxy(FileHandler):
        def do_GET(self):
            self.server.asked.append((self.path, self.headers["Proxy-Authorization"]))
            self.send_file(b"from the proxy")

    url = f"{server.url}/a.parquet"
    with serving(Proxy) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("http://", "me:secret@"))
        monkeypatch.setenv("no_proxy", "")
        assert size_of(url) == len(b"from the proxy")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert size_of(url) == len(FILES["a.parquet"])
    assert proxy.asked == [(url, f"Basic {base64.b64encode(b'me:secret').decode()}")]


def test_reads_share_a_connection(server):
    class KeepingAlive(FileHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.server.asked.append(self.client_address)
            super().do_GET()

    server.RequestHandlerClass = KeepingAlive
    with open_file(f"{server.url}/a.parquet") as file:
        assert b"".join(iter(lambda: file.read(100), b"")) == FILES["a.parquet"]
    assert len(server.asked) > 2 and len(set(server.asked)) == 1


def test_https_needs_a_certificate_that_the_system_trusts(server, monkeypatch, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)

    class Encrypting(FileHandler):
        def setup(self):
            self.request = context.wrap_socket(self.request, server_side=True)
            super().setup()

    server.RequestHandlerClass = Encrypting
    url = f"{server.url.replace('http', 'https')}/a.parquet"
    with pytest.raises(InputError, match=r"cannot reach .*certificate verify failed"):
        size_of(url)
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.crt"))
    assert size_of(url) == len(FILES["a.parquet"])


def test_an_unknown_host_and_a_malformed_url_are_not_retried(server, monkeypatch):
    def unknown(*_):
        raise socket.gaierror(socket.EAI_NONAME, "no such name")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(InputError, match=r"cannot reach .*no such name"):
        size_of(f"{server.url}/a.parquet")
    with pytest.raises(InputError, match="is no HTTP URL"):
        size_of("http://127.0.0.1:port/a.parquet")


def test_an_upload_that_fails_never_appears_on_a_store_that_commits_as_it_closes():
    """The stand-in behaves as adlfs does for Azure."""
    stored = {}

    class Blob(AbstractBufferedFile):
        def _upload_chunk(self, final=False):
            if final:
                stored[self.path] = self.buffer.getvalue()

    class Blobs(fsspec.AbstractFileSystem):
        protocol = "blobs"

        def _open(self, path, mode, block_size, **_):
            return Blob(self, path, mode, block_size)

    fsspec.register_implementation("blobs", Blobs, clobber=True)
    with suppress(KeyError), open_folder("blobs://run").writer("torn") as file:
        file.write(b"half")
        raise KeyError
    with open_folder("blobs://run").writer("whole") as file:
        file.write(b"all")
    assert stored == {"run/whole": b"all"}
