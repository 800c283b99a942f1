"""Real servers on loopback: SeaweedFS for S3, behind a proxy that can misbehave, and the web."""

import hashlib
import html
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

import pytest

from tests.support import ROOT

HOST = "127.0.0.1"
KEY, SECRET = "dummy-key", "dummy-secret"


@dataclass(eq=False)
class Request:
    method: str
    target: str
    headers: dict
    body: bytes
    size: int = 0  # of the body that was sent, or for a GET of the one that came back


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes = b""
    cut: bool = False  # hang up half way through the body


class Server(ThreadingHTTPServer):
    """Logs requests. `meddle(request)` may return a reply to send in place of the true one."""

    request_queue_size = 64

    def __init__(self):
        super().__init__((HOST, 0), _Handler)
        self.address = f"http://{HOST}:{self.server_port}"
        self.reset()

    def reset(self):
        self.requests = []
        self.meddle = lambda request: None

    def sent(self, method, word=""):
        return [r for r in self.requests if r.method == method and word in r.target]

    @property
    def downloaded(self):
        return sum(request.size for request in self.sent("GET"))

    def handle_error(self, request, client_address):
        """Clients hang up on replies that they do not want."""

    @contextmanager
    def running(self):
        thread = threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True)
        thread.start()
        with self:
            yield self
            self.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body)
        self.server.requests.append(request)
        reply = self.server.meddle(request) or self.server.answer(request)
        request.size, request.body = len(body or reply.body), b""
        self.send_response_only(reply.status)
        for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body[: len(reply.body) // 2] if reply.cut else reply.body)
        self.close_connection |= reply.cut

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve  # noqa: N815


class Web(Server):
    """Serves the bytes in `files`, by name."""

    def __init__(self):
        super().__init__()
        self.files = {}
        self.ranges = True
        self.options = None

    def put(self, name, data):
        self.files[name] = data
        return self.url(name)

    def delete(self, name):
        del self.files[name]

    def url(self, name):
        return f"{self.address}/{quote(name)}"

    def answer(self, request):
        name = unquote(request.target.partition("?")[0])[1:]
        if name.endswith("/"):
            inside = [quote(n.removeprefix(name)) for n in self.files if n.startswith(name)]
            page = "".join(f'<a href="{html.escape(link)}">x</a>' for link in ["../", *inside])
            return Reply(200, {"Content-Type": "text/html"}, page.encode())
        if (data := self.files.get(name)) is None:
            return Reply(404, {})
        headers = {"ETag": f'"{hashlib.sha256(data[-4096:]).hexdigest()}"'}
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
        if not (span and self.ranges):
            return Reply(200, headers, data)
        start, end = int(span[1]), min(int(span[2]) + 1, len(data))
        if start >= len(data):
            return Reply(416, {})
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
        return Reply(206, headers, data[start:end])


class S3(Server):
    """The way to SeaweedFS. `client` goes there directly, and is the tests' own view."""

    def __init__(self, port):
        import botocore.config
        import botocore.session

        super().__init__()
        self._port = port
        self.bucket = "checkpoints"
        self.options = {"endpoint_url": self.address, "key": KEY, "secret": SECRET}
        self.client = botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://{HOST}:{port}",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=botocore.config.Config(signature_version="s3v4"),
        )

    def reset(self):
        super().reset()
        self.prefix = f"{uuid.uuid4().hex}/"

    def url(self, name=""):
        return f"s3://{self.bucket}/{self.prefix}{name}"

    def put(self, name, data):
        self.client.put_object(Bucket=self.bucket, Key=self.prefix + name, Body=data)
        return self.url(name)

    def delete(self, name):
        self.client.delete_object(Bucket=self.bucket, Key=self.prefix + name)

    def get(self, name):
        return self.client.get_object(Bucket=self.bucket, Key=self.prefix + name)["Body"].read()

    def names(self):
        found = self.client.list_objects_v2(Bucket=self.bucket, Prefix=self.prefix)
        return [entry["Key"].removeprefix(self.prefix) for entry in found.get("Contents", [])]

    def unfinished_uploads(self):
        found = self.client.list_multipart_uploads(Bucket=self.bucket).get("Uploads", [])
        return [upload for upload in found if upload["Key"].startswith(self.prefix)]

    def answer(self, request):
        headers = dict(request.headers)
        with closing(http.client.HTTPConnection(HOST, self._port, timeout=120)) as connection:
            connection.request(request.method, request.target, request.body, headers)
            reply = connection.getresponse()
            kept = {k: v for k, v in reply.getheaders() if k != "Transfer-Encoding"}
            return Reply(reply.status, kept, reply.read())


@pytest.fixture
def web():
    pytest.importorskip("aiohttp", reason="the `remote` extra is not installed")
    with Web().running() as server:
        yield server


@pytest.fixture
def s3(seaweed):
    """An empty folder of a bucket, and an empty log."""
    seaweed.reset()
    return seaweed


@pytest.fixture(scope="session")
def seaweed():
    pytest.importorskip("s3fs", reason="the `remote` extra is not installed")
    weed = shutil.which("weed", path=ROOT / ".tools/seaweedfs/bin") or shutil.which("weed")
    if not weed:
        pytest.skip(
            "SeaweedFS is not installed: "
            "micromamba create -y -p .tools/seaweedfs -c conda-forge seaweedfs"
        )
    with ExitStack() as stack:
        # A short path, since it holds Unix sockets.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _forget_aws_settings(stack.enter_context(pytest.MonkeyPatch.context()))
        port, process = stack.enter_context(_running(weed, folder))
        server = stack.enter_context(S3(port).running())
        stack.callback(server.client.close)
        _wait_until_writable(server, port, process, folder / "log")
        yield server


def _forget_aws_settings(patch):
    """So that nothing can reach a real account or a cloud's metadata service."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_")):
            patch.delenv(name)
    patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    patch.setenv("AWS_CONFIG_FILE", os.devnull)
    patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    patch.setenv("no_proxy", f"{HOST},{os.environ.get('no_proxy', '')}")


@contextmanager
def _running(weed, folder):
    user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [{**user, "actions": ["Admin"]}]}))
    # One volume a bucket, in place of seven.
    (folder / "master.toml").write_text("[master.volume_growth]\ncopy_1 = 1\n")
    parts = ("master", "volume", "filer", "s3")
    flags = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    with ExitStack() as stack:
        free = [stack.enter_context(socket.create_server((HOST, 0))) for _ in flags]
        ports = {flag: held.getsockname()[1] for flag, held in zip(flags, free, strict=True)}
    settings = {
        **ports,
        "ip": HOST,
        "ip.bind": HOST,
        "master.telemetry": "false",
        "master.peers": "none",
        "dir": folder,
        "volume.max": 8,
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
        **{f"{part}.localSocket": folder / f"{part}.sock" for part in ("filer", "s3")},
    }
    command = [weed, "server", *(f"-{flag}={value}" for flag, value in settings.items())]
    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        yield ports["s3.port"], process
    finally:
        process.kill()
        process.wait()
        for part in parts:  # it has no flag for where these go
            Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock").unlink(True)


def _wait_until_writable(server, port, process, log):
    deadline = time.monotonic() + 120
    while True:
        try:
            socket.create_connection((HOST, port)).close()
            break
        except OSError:
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
    server.client.create_bucket(Bucket=server.bucket)
    # A new server takes one object and then stalls for fifteen seconds, about s3fs's timeout.
    for name in ("first", "second"):
        server.put(name, b"ready")
