"""A stand-in for the Hugging Face Hub on loopback, for the real client to talk to."""

import base64
import hashlib
import json
import re
import threading
import time
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import close_session, constants, file_download, hf_api
from huggingface_hub.utils import _http

TOKEN = "hf_standin"
_REPO = r"([\w.-]+/[\w.-]+)"


class StandInHub(ThreadingHTTPServer):
    """The token is that of the user `me`, who may also write in the organisation `org`.

    Attributes:
        repos: Each repo's files. Any change to them is a new commit.
        private, gated: The private repos, and each gated one's "auto" or "manual".
        renamed: The repo that each old name leads to.
        pulls: The repo and the files of each pull request.
        faults: Maps a pattern for "METHOD path" to its next answers: a status, 0 to hang up,
            "silence", or a function to call before the usual answer.
        ranges: The file, the offset and the size of each range that was asked for.
        spoil: Gives the status and the body of a range's reply, and may change its headers.
        head: A commit for the API to name in place of the true one, as a mirror may.
    """

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reset()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }

    def reset(self):
        self.repos, self.private, self.gated, self.renamed = {}, set(), {}, {}
        self.pulls, self.objects, self.faults, self.log = [], {}, {}, []
        self.head, self.token = None, {"role": "write"}
        self.ranges, self.spoil = [], lambda offset, part, headers: (206, part)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def publish(self, repo, folder):
        files = [file for file in folder.rglob("*") if file.is_file()]
        self.repos[repo] = {str(file.relative_to(folder)): file.read_bytes() for file in files}

    def commit(self, repo):
        files = sorted((name, _digest(content)) for name, content in self.repos[repo].items())
        return _digest(repr((repo, files)).encode())[:40]

    def access(self, repo):
        return "private" if repo in self.private else self.gated.get(repo, "public")

    def card(self, repo):
        return self.repos[repo]["README.md"].decode()

    def downloads(self):
        """The files that were fetched whole."""
        return {name for kind, name in self.log if kind == "whole"}

    def changes(self):
        """The requests that change something."""
        requests = [request for kind, request in self.log if kind == "request"]
        return [request for request in requests if not request.startswith(("GET", "HEAD"))]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for key, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def _handle(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = f"{self.command} {unquote(urlsplit(self.path).path)}"
        self.server.log.append(("request", request))
        for pattern, statuses in self.server.faults.items():
            if statuses and re.search(pattern, request):
                if callable(fault := statuses.pop(0)):
                    fault()
                    break
                status, _, code = str(fault).partition(" ")
                if status == "silence":
                    self.rfile.read()  # Until the client hangs up.
                elif status != "0":
                    self._send(int(status), {"error": "fault"}, Retry_After=0, X_Error_Code=code)
                return
        for pattern, route in _ROUTES.items():
            if match := re.fullmatch(pattern, request):
                if _REPO not in pattern:
                    return route(self, *match.groups())
                if not (repo := self._visible(match[1])):
                    return self._send(404, {"error": "no repo"}, X_Error_Code="RepoNotFound")
                return route(self, repo, *match.groups()[1:])
        self._send(404, {"error": "no route"})

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = _handle

    def _has_token(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def _may_write(self, repo):
        return self._has_token() and repo.startswith(("me/", "org/"))

    def _visible(self, name):
        """Names are not case-sensitive."""
        name = self.server.renamed.get(name, name)
        repo = next((repo for repo in self.server.repos if repo.lower() == name.lower()), None)
        return None if repo in self.server.private and not self._may_write(repo) else repo

    def _named_repo(self):
        asked = json.loads(self.body)
        return f"{asked.get('organization') or 'me'}/{asked['name']}"

    def whoami(self):
        if not self._has_token():
            return self._send(401, {"error": "bad token"})
        orgs = [{"name": "org", "roleInOrg": "write"}, {"name": "other", "roleInOrg": "read"}]
        self._send(200, {"name": "me", "orgs": orgs, "auth": {"accessToken": self.server.token}})

    def auth_check(self, repo):
        self._send(200 if self._may_write(repo) else 403, {})

    def create(self):
        repo = self._named_repo()
        if not self._may_write(repo):
            return self._send(403, {"error": "not yours"})
        exists = repo in self.server.repos
        if not exists and json.loads(self.body).get("visibility") == "private":
            self.server.private.add(repo)
        self.server.repos.setdefault(repo, {})
        self._send(409 if exists else 200, {"url": f"{self.server.url}/{repo}"})

    def delete(self):
        del self.server.repos[repo := self._named_repo()]
        self.server.private.discard(repo)
        self._send(200, {})

    def settings(self, repo):
        asked = json.loads(self.body)
        if asked.get("gated"):
            self.server.gated[repo] = asked["gated"]
        if asked.get("visibility") == "public":
            self.server.private.discard(repo)
        self._send(200, {})

    def info(self, repo):
        info = {"id": repo, "sha": self.server.head or self.server.commit(repo)}
        info["siblings"] = [{"rfilename": name} for name in self.server.repos[repo]]
        info["private"] = repo in self.server.private
        self._send(200, info | {"gated": self.server.gated.get(repo, False)})

    def tree(self, repo):
        files = self.server.repos[repo].items()
        self._send(
            200,
            [{"type": "file", "path": k, "size": len(v), "oid": _digest(v)[:40]} for k, v in files],
        )

    def resolve(self, repo, name):
        commit = self.server.commit(repo)
        if (content := self.server.repos[repo].get(name)) is None:
            return self._send(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        headers = {"X_Repo_Commit": commit, "ETag": f'"{_digest(content)}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            part = content[int(span[1]) : int(span[2]) + 1]
            self.server.ranges.append((name, int(span[1]), len(part)))
            return self._send(*self.server.spoil(int(span[1]), part, headers), **headers)
        if self.command == "GET":
            self.server.log.append(("whole", name))
        self._send(200, content, **headers)

    def preupload(self, _):
        modes = {True: "lfs", False: "regular"}
        files = [
            {
                "path": f["path"],
                "uploadMode": modes[f["path"].endswith("tensors")],
                "shouldIgnore": False,
            }
            for f in json.loads(self.body)["files"]
        ]
        self._send(200, {"files": files})

    def batch(self, _):
        objects = [
            each | {"actions": {"upload": {"href": f"{self.server.url}/objects/{each['oid']}"}}}
            for each in json.loads(self.body)["objects"]
        ]
        self._send(200, {"transfer": "basic", "objects": objects})

    def put(self, oid):
        self.server.objects[oid] = self.body
        self._send(200)

    def commit(self, repo):
        header, *lines = map(json.loads, self.body.splitlines())
        is_pull = parse_qs(urlsplit(self.path).query).get("create_pr") == ["1"]
        if not (is_pull or self._may_write(repo)):
            return self._send(403, {"error": "pass create_pr=1"})
        if header["value"].get("parentCommit") not in (None, self.server.commit(repo)):
            return self._send(412, {"error": "a commit has happened since"})
        files = dict(self.server.repos[repo])
        for line in lines:
            key, value = line["key"], line["value"]
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                files[value["path"]] = self.server.objects[value["oid"]]
            elif key == "deletedFile":
                del files[value["path"]]
        url, pull = f"{self.server.url}/{repo}", {}
        if is_pull:
            self.server.pulls.append((repo, files))
            pull = {"pullRequestUrl": f"{url}/discussions/{len(self.server.pulls)}"}
        else:
            self.server.repos[repo] = files
        commit = self.server.commit(repo)
        self._send(200, {"commitUrl": f"{url}/commit/{commit}", "commitOid": commit} | pull)


@lru_cache(maxsize=32)
def _digest(content):
    return hashlib.sha256(content).hexdigest()


_ROUTES = {
    "GET /api/whoami-v2": _Handler.whoami,
    "POST /api/repos/create": _Handler.create,
    "DELETE /api/repos/delete": _Handler.delete,
    f"PUT /api/models/{_REPO}/settings": _Handler.settings,
    f"GET /api/models/{_REPO}/auth-check/write": _Handler.auth_check,
    "POST /api/validate-yaml": lambda handler: handler._send(200, {}),
    f"GET /api/models/{_REPO}(?:/revision/[^/]+)?": _Handler.info,
    f"GET /api/models/{_REPO}/tree/.+": _Handler.tree,
    f"(?:GET|HEAD) /{_REPO}/resolve/[^/]+/(.+)": _Handler.resolve,
    f"POST /api/models/{_REPO}/preupload/main": _Handler.preupload,
    rf"POST /{_REPO}\.git/info/lfs/objects/batch": _Handler.batch,
    r"PUT /objects/(\w+)": _Handler.put,
    f"POST /api/models/{_REPO}/commit/main": _Handler.commit,
}


def files_of(folder):
    """Those that are not hidden."""
    return {file.name: file.read_bytes() for file in folder.glob("[!.]*")}


def point_client_at(hub, monkeypatch):
    """Make this process's client use the stand-in, and retry without waiting."""
    for name, value in hub.env.items():
        monkeypatch.setenv(name, value)
    settings = {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HOME": hub.env["HF_HOME"],
        "HF_HUB_CACHE": hub.env["HF_HUB_CACHE"],
        "HF_TOKEN_PATH": hub.env["HF_HOME"] + "/token",
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_OFFLINE": False,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    impatient = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
    monkeypatch.setattr(_http, "time", impatient)
    monkeypatch.setattr(file_download, "time", impatient)
    monkeypatch.setitem(
        import_module("huggingface_hub.utils.tqdm").progress_bar_states, "_global", False
    )
    close_session()
