"""Loopback stand-ins for WebHDFS, DBFS and the Hugging Face Hub, for their real clients to use."""

import base64
import hashlib
import itertools
import json
import socket
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import pytest

from tests.servers import HOST, Reply, Server, Web


def answer(body, status=200):
    return Reply(status, {"Content-Type": "application/json"}, json.dumps(body).encode())


class _Tree(Server):
    """Files and folders by absolute path. Its rename refuses to replace a file."""

    def __init__(self):
        super().__init__()
        self.files, self.folders, self.times = {}, {"/", "/run"}, {}
        self._clock = itertools.count(1)

    def has(self, path):
        return path in self.files or path in self.folders

    def inside(self, folder):
        paths = [*self.files, *self.folders - {"/"}]
        return [path for path in paths if (path.rpartition("/")[0] or "/") == folder]

    def store(self, path, data):
        self.files[path], self.times[path] = data, next(self._clock)

    def rename(self, source, destination):
        if source not in self.files or self.has(destination):
            return False
        self.files[destination], self.times[destination] = (
            self.files.pop(source),
            self.times[source],
        )
        return True

    def delete(self, path):
        self.files.pop(path, None)
        self.folders.discard(path)


class WebHdfs(_Tree):
    options = None

    def url(self, name):
        return f"webhdfs://{HOST}:{self.server_port}/run/{name}"

    def is_move(self, request):
        return "op=RENAME" in request.target

    def _status(self, path):
        return {
            "pathSuffix": path.rpartition("/")[2],
            "type": "FILE" if path in self.files else "DIRECTORY",
            "length": len(self.files.get(path, b"")),
            "modificationTime": self.times.get(path, 0),
        }

    def answer(self, request):
        parts = urlsplit(request.target)
        path, query = unquote(parts.path).removeprefix("/webhdfs/v1"), dict(parse_qsl(parts.query))
        match query["op"]:
            case "CREATE" | "APPEND" if "datanode" not in query:
                return Reply(307, {"Location": f"{self.address}{request.target}&datanode=1"})
            case "CREATE":
                self.store(path, request.body)
            case "MKDIRS":
                self.folders.add(path)
            case "RENAME":  # a refusal is a success with `false` in it
                return answer({"boolean": self.rename(path, query["destination"])})
            case _ if not self.has(path):
                fault = {"exception": "FileNotFoundException", "message": path}
                return answer({"RemoteException": fault}, 404)
            case "APPEND":
                self.store(path, self.files[path] + request.body)
            case "DELETE":
                self.delete(path)
            case "GETFILESTATUS":
                return answer({"FileStatus": self._status(path)})
            case "LISTSTATUS":
                found = [self._status(inner) for inner in self.inside(path)]
                return answer({"FileStatuses": {"FileStatus": found}})
            case "OPEN":
                return Reply(
                    200, {}, self.files[path][int(query["offset"]) :][: int(query["length"])]
                )
        return answer({"boolean": True})


class Dbfs(_Tree):
    def __init__(self):
        super().__init__()
        self.options = {"instance": f"{HOST}:{self.server_port}", "token": "dummy"}

    def url(self, name):
        return f"dbfs:///run/{name}"

    def is_move(self, request):
        return request.target.endswith("/move")

    def _status(self, path):
        size = len(self.files.get(path, b""))
        return {"path": path, "is_dir": path in self.folders, "file_size": size}

    def answer(self, request):
        fields = json.loads(request.body)
        path = fields.get("path") or fields.get("handle") or fields.get("source_path") or "/"
        match request.target.rpartition("/")[2]:
            case "create":
                self.store(path, b"")
                return answer({"handle": path})
            case "mkdirs":
                self.folders.add(path)
            case _ if not self.has(path):
                return answer({"error_code": "RESOURCE_DOES_NOT_EXIST", "message": path}, 404)
            case "add-block":
                self.store(path, self.files[path] + base64.b64decode(fields["data"]))
            case "move" if not self.rename(path, fields["destination_path"]):
                return answer({"error_code": "RESOURCE_ALREADY_EXISTS", "message": "exists"}, 400)
            case "delete":
                self.delete(path)
            case "list":
                paths = [path] if path in self.files else self.inside(path)
                return answer({"files": [self._status(inner) for inner in paths]})
            case "read":
                data = self.files[path][fields["offset"] :][: fields["length"]]
                return answer({"data": base64.b64encode(data).decode()})
        return answer({})


class Hub(Server):
    """The repository `owner/model`. Its files are served by `cdn`, which is another origin."""

    def __init__(self, cdn):
        super().__init__()
        self.cdn = cdn
        self.options = {"endpoint": self.address, "token": "hf_dummy"}
        self.commits = {}
        self.push({})

    def push(self, files):
        commit = f"{len(self.commits):040x}"
        self.commits[commit] = self.commits["main"] = {**self.commits.get("main", {}), **files}
        self.head = commit

    def answer(self, request):
        path = unquote(urlsplit(request.target).path)
        match path.strip("/").split("/"):
            case ["owner", "model", "resolve", revision, *name]:
                return self._resolve(revision, "/".join(name))
            case ["api", "models", "owner", "model", "tree", revision, *folder]:
                return self._tree(self.commits[revision], "".join(f"{step}/" for step in folder))
            case ["api", "models", "owner", "model", "preupload", _]:
                files = json.loads(request.body)["files"]
                modes = {"uploadMode": "regular", "shouldIgnore": False}
                return answer({"files": [{"path": file["path"], **modes} for file in files]})
            case ["api", "models", "owner", "model", "commit", _]:
                added = [json.loads(line)["value"] for line in request.body.splitlines()[1:]]
                self.push({file["path"]: base64.b64decode(file["content"]) for file in added})
                url = f"{self.address}/owner/model/commit/{self.head}"
                return answer({"commitUrl": url, "commitOid": self.head})
            case ["api", "models", "owner", "model", *_]:
                return answer({"id": "owner/model", "sha": self.head})
        return Reply(404, {"X-Error-Code": "RepoNotFound"})

    def _resolve(self, revision, name):
        if (data := self.commits[revision].get(name)) is None:
            return Reply(404, {"X-Error-Code": "EntryNotFound"})
        location = self.cdn.put(_oid(data), data) + f"?name={quote(name, safe='')}"
        commit = self.head if revision == "main" else revision
        return Reply(302, {"Location": location, "X-Repo-Commit": commit})

    def _tree(self, files, prefix):
        found = {}
        for path, data in files.items():
            if path.startswith(prefix):
                name, is_folder, _ = path.removeprefix(prefix).partition("/")
                kind = "directory" if is_folder else "file"
                found[name] = {
                    "type": kind,
                    "path": prefix + name,
                    "size": len(data),
                    "oid": _oid(data),
                }
        if prefix and not found:
            return Reply(404, {"X-Error-Code": "EntryNotFound"})
        return answer(list(found.values()))


def _oid(data):
    return hashlib.sha256(data).hexdigest()[:40]


@pytest.fixture
def webhdfs():
    pytest.importorskip("requests", reason="fsspec's WebHDFS client needs requests")
    with WebHdfs().running() as server:
        yield server


@pytest.fixture
def dbfs(monkeypatch):
    requests = pytest.importorskip("requests", reason="fsspec's DBFS client needs requests")
    send = requests.adapters.HTTPAdapter.send

    def without_tls(adapter, request, **options):  # the client knows only https
        request.url = request.url.replace(f"https://{HOST}:", f"http://{HOST}:")
        return send(adapter, request, **options)

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", without_tls)
    with Dbfs().running() as server:
        yield server


@pytest.fixture
def hub(monkeypatch):
    library = pytest.importorskip("huggingface_hub")
    constants = pytest.importorskip("huggingface_hub.constants")
    pytest.importorskip("aiohttp", reason="the `remote` extra is not installed")
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host == HOST, f"a test tried to reach {host}"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setenv("no_proxy", "*")
    with Web().running() as cdn, Hub(cdn).running() as server:
        # The library finds its own address in the template, so the two change together.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server
        library.close_session()
