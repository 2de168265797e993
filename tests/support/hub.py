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

from mlxq.storage.hub import retrying

TOKEN = "hf_standin"
URL_SECONDS = 3600
WINDOW_SECONDS = 300
_MOST_FILES_IN_A_COMMIT = 100
_REPO = r"([\w.-]+/[\w.-]+)"


class StandInHub(ThreadingHTTPServer):
    """The token is that of the user `me`, who may also write in the organisation `org`.

    Like the real Hub, it redirects weights to signed URLs on another host, which expire, and it
    limits the requests to `/resolve/`. Its clock moves only when the client sleeps.

    Attributes:
        repos: Each repo's files. Any change to them is a new commit.
        private, gated: The private repos, and each gated one's "auto" or "manual".
        renamed: The repo that each old name leads to.
        pulls: The repo and the files of each pull request.
        faults: Maps a pattern for "METHOD path" to its next answers: a status, 0 to hang up,
            "silence", "lands" for a 504 after the work is done, or a function to call before the
            usual answer.
        now, down_until: The clock, and the time until which every answer is a 503.
        latency: The real seconds that each request takes.
        resolves: The time and the file of each request to `/resolve/`. `most_resolves` are
            allowed in a window.
        history: The files of a repo after each commit to its main branch.
        uploaded: The size of each large file that was sent.
        tokens_on_storage: The requests that took a token to the other host.
        ranges: The file, the offset and the size of each range that was asked for.
        spoil: Gives the status and the body of a range's reply, and may change its headers.
        head: A commit for the API to name in place of the true one, as a mirror may.
    """

    request_queue_size = 64

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reset()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.storage = f"http://localhost:{self.server_port}/storage"
        self.env = {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1,localhost",
        }

    def reset(self):
        self.repos, self.private, self.gated, self.renamed = {}, set(), {}, {}
        self.pulls, self.objects, self.faults, self.log = [], {}, {}, []
        self.head, self.token = None, {"role": "write"}
        self.ranges, self.spoil = [], lambda offset, part, headers: (206, part)
        self.now, self.down_until, self.latency, self._woke = 0, 0, 0, {}
        self.resolves, self.most_resolves = [], 5000
        self.history, self.uploaded, self.tokens_on_storage = [], [], []
        self.card_errors, self.is_pro = [], False

    def sleep(self, seconds):
        """Threads that sleep at the same time move the clock only once."""
        thread = threading.current_thread()
        self._woke[thread] = self._woke.get(thread, self.now) + seconds
        self.now = max(self.now, self._woke[thread])

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def publish(self, repo, folder):
        files = [file for file in folder.rglob("*") if file.is_file()]
        self.repos[repo] = {str(file.relative_to(folder)): file.read_bytes() for file in files}

    def commit(self, repo, revision=None):
        return _commit_of(repo, self.files(repo, revision))

    def files(self, repo, revision=None):
        """Those of the pull request with this ref or commit, or else of the main branch."""
        for number, (_, files) in enumerate(self.pulls, 1):
            if revision in (f"refs/pr/{number}", _commit_of(repo, files)):
                return files
        return self.repos[repo]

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
        return [x for x in requests if not x.startswith(("GET", "HEAD", "POST /api/validate"))]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, status, body=b"", **headers):
        if self.times_out:
            status, body, headers = 504, b"", {}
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
        self.times_out = False
        time.sleep(self.server.latency)
        if self.server.now < self.server.down_until:
            return self._send(503)
        for pattern, statuses in self.server.faults.items():
            if statuses and re.search(pattern, request):
                if callable(fault := statuses.pop(0)):
                    fault()
                    break
                if fault == "lands":
                    self.times_out = True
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
        facts = {"name": "me", "isPro": self.server.is_pro, "orgs": orgs}
        self._send(200, facts | {"auth": {"accessToken": self.server.token}})

    def validate(self):
        errors = [{"message": message} for message in self.server.card_errors]
        self._send(400 if errors else 200, {"errors": errors})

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
        self.server.objects.clear()
        self._send(200, {})

    def settings(self, repo):
        asked = json.loads(self.body)
        if asked.get("gated"):
            self.server.gated[repo] = asked["gated"]
        if asked.get("visibility") == "public":
            self.server.private.discard(repo)
        self._send(200, {})

    def info(self, repo, revision):
        info = {"id": repo, "sha": self.server.head or self.server.commit(repo, revision)}
        info["siblings"] = [{"rfilename": name} for name in self.server.repos[repo]]
        info["private"] = repo in self.server.private
        self._send(200, info | {"gated": self.server.gated.get(repo, False)})

    def tree(self, repo, revision):
        listed = []
        for name, content in self.server.files(repo, revision).items():
            size, digest = len(content), _digest(content)
            listed.append({"type": "file", "path": name, "size": size, "oid": digest[:40]})
            if _is_large(name):
                listed[-1]["lfs"] = {"oid": digest, "size": size, "pointerSize": 130}
        self._send(200, listed)

    def discussions(self, repo):
        pulls = [
            {"num": number, "title": "Upload with mlxq", "status": "open", "isPullRequest": True}
            | {"createdAt": "2026-01-01T00:00:00.000Z", "repo": {"name": repo, "type": "model"}}
            for number in range(len(self.server.pulls), 0, -1)
        ]
        self._send(200, {"count": len(pulls), "start": 0, "discussions": pulls})

    def resolve(self, repo, revision, name):
        hub = self.server
        window, passed = divmod(hub.now, WINDOW_SECONDS)
        if sum(at // WINDOW_SECONDS == window for at, _ in hub.resolves) >= hub.most_resolves:
            return self._send(429, RateLimit=f'"resolvers";r=0;t={WINDOW_SECONDS - passed:.0f}')
        hub.resolves.append((hub.now, name))
        commit = hub.commit(repo, revision)
        if (content := hub.files(repo, revision).get(name)) is None:
            return self._send(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if not _is_large(name):
            return self._serve(name, content, X_Repo_Commit=commit)
        signed = f"{hub.storage}/{hub.now + URL_SECONDS:.0f}/{commit}/{repo}/{name}"
        linked = {"X_Linked_Etag": f'"{_digest(content)}"', "X_Linked_Size": len(content)}
        self._send(302, Location=signed, X_Repo_Commit=commit, **linked)

    def stored(self, expires, commit, owner, repo, name):
        if "Authorization" in self.headers:
            self.server.tokens_on_storage.append(self.path)
        if self.server.now > int(expires):
            return self._send(403, b"Request has expired")
        self._serve(name, self.server.files(f"{owner}/{repo}", commit)[name])

    def _serve(self, name, content, **headers):
        headers["ETag"] = f'"{_digest(content)}"'
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            part = content[int(span[1]) : int(span[2]) + 1]
            self.server.ranges.append((name, int(span[1]), len(part)))
            return self._send(*self.server.spoil(int(span[1]), part, headers), **headers)
        if self.command == "GET":
            self.server.log.append(("whole", name))
        self._send(200, content, **headers)

    def preupload(self, repo, revision):
        held = self.server.files(repo, revision)
        modes = {True: "lfs", False: "regular"}
        files = [
            {
                "path": f["path"],
                "uploadMode": modes[_is_large(f["path"])],
                "shouldIgnore": False,
                # The client leaves out a file whose hash the repo already has.
                "oid": _digest(held[f["path"]]) if f["path"] in held else None,
            }
            for f in json.loads(self.body)["files"]
        ]
        self._send(200, {"files": files})

    def batch(self, _):
        objects = json.loads(self.body)["objects"]
        for each in objects:
            if each["oid"] not in self.server.objects:
                each["actions"] = {"upload": {"href": f"{self.server.url}/objects/{each['oid']}"}}
        self._send(200, {"transfer": "basic", "objects": objects})

    def put(self, oid):
        self.server.objects[oid] = self.body
        self.server.uploaded.append(len(self.body))
        self._send(200)

    def commit(self, repo, revision):
        header, *lines = map(json.loads, self.body.splitlines())
        is_pull = parse_qs(urlsplit(self.path).query).get("create_pr") == ["1"]
        if not (is_pull or revision != "main" or self._may_write(repo)):
            return self._send(403, {"error": "pass create_pr=1"})
        if header["value"].get("parentCommit") not in (None, self.server.commit(repo, revision)):
            return self._send(412, {"error": "a commit has happened since"})
        if len(lines) > _MOST_FILES_IN_A_COMMIT:
            return self._send(413, {"error": "too many files"})
        files = dict(self.server.files(repo, revision))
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
        elif revision != "main":
            self.server.pulls[int(revision.rpartition("/")[2]) - 1] = repo, files
        else:
            self.server.repos[repo] = files
            self.server.history.append(files)
        commit = _commit_of(repo, files)
        self._send(200, {"commitUrl": f"{url}/commit/{commit}", "commitOid": commit} | pull)


def _is_large(name):
    return name.endswith((".safetensors", ".gguf"))


def _commit_of(repo, files):
    digests = sorted((name, _digest(content)) for name, content in files.items())
    return hashlib.sha1(repr((repo, digests)).encode()).hexdigest()


@lru_cache(maxsize=512)
def _digest(content):
    return hashlib.sha256(content).hexdigest()


_ROUTES = {
    "GET /api/whoami-v2": _Handler.whoami,
    "POST /api/repos/create": _Handler.create,
    "DELETE /api/repos/delete": _Handler.delete,
    f"PUT /api/models/{_REPO}/settings": _Handler.settings,
    f"GET /api/models/{_REPO}/auth-check/write": _Handler.auth_check,
    "POST /api/validate-yaml": _Handler.validate,
    f"GET /api/models/{_REPO}(?:/revision/(.+))?": _Handler.info,
    f"GET /api/models/{_REPO}/tree/(.+)": _Handler.tree,
    f"GET /api/models/{_REPO}/discussions": _Handler.discussions,
    r"(?:GET|HEAD) /storage/(\d+)/(\w+)/([^/]+)/([^/]+)/(.+)": _Handler.stored,
    f"(?:GET|HEAD) /{_REPO}/resolve/([^/]+)/(.+)": _Handler.resolve,
    f"POST /api/models/{_REPO}/preupload/(.+)": _Handler.preupload,
    rf"POST /{_REPO}\.git/info/lfs/objects/batch": _Handler.batch,
    r"PUT /objects/(\w+)": _Handler.put,
    f"POST /api/models/{_REPO}/commit/(.+)": _Handler.commit,
}


def files_of(folder):
    """Those that are not hidden."""
    return {file.name: file.read_bytes() for file in folder.glob("[!.]*")}


def point_client_at(hub, monkeypatch):
    """Make this process's client use the stand-in, and sleep on its clock."""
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
    impatient = SimpleNamespace(**vars(time) | {"sleep": hub.sleep})
    for module in (_http, file_download, retrying):
        monkeypatch.setattr(module, "time", impatient)
    monkeypatch.setitem(
        import_module("huggingface_hub.utils.tqdm").progress_bar_states, "_global", False
    )
    close_session()
