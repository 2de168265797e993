"""A stand-in for the Hugging Face Hub on loopback, for the real client to talk to."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee00" * 5
TOKEN = "hf_standin"
_REPO = r"([\w.-]+/[\w.-]+)"


class StandInHub(ThreadingHTTPServer):
    """`faults` maps a pattern for "METHOD path" to the statuses of its next answers. 0 hangs up."""

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self.private, self.objects, self.faults, self.log = {}, set(), {}, {}, []
        self.head = COMMIT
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

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def publish(self, repo, folder):
        files = [file for file in folder.rglob("*") if file.is_file()]
        self.repos[repo] = {str(file.relative_to(folder)): file.read_bytes() for file in files}

    def downloads(self):
        """The files that were fetched whole."""
        return {path.split(f"{COMMIT}/")[1] for kind, path in self.log if kind == "whole"}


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
                status, _, code = str(statuses.pop(0)).partition(" ")
                if status == "silence":
                    self.rfile.read()  # Until the client hangs up.
                elif status != "0":
                    self._send(int(status), {"error": "fault"}, Retry_After=0, X_Error_Code=code)
                return
        for pattern, route in _ROUTES.items():
            if match := re.fullmatch(pattern, request):
                if _REPO in pattern and match[1] not in self.server.repos:
                    return self._send(404, {"error": "no repo"}, X_Error_Code="RepoNotFound")
                return route(self, *match.groups())
        self._send(404, {"error": "no route"})

    do_GET = do_HEAD = do_POST = do_PUT = _handle

    def whoami(self):
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self._send(401, {"error": "bad token"})
        self._send(200, {"name": "me", "auth": {"accessToken": {"role": "write"}}})

    def create(self):
        asked = json.loads(self.body)
        repo = f"{asked.get('organization') or 'me'}/{asked['name']}"
        exists = repo in self.server.repos
        if not exists and (asked.get("private") or asked.get("visibility") == "private"):
            self.server.private.add(repo)
        self.server.repos.setdefault(repo, {})
        self._send(409 if exists else 200, {"url": f"{self.server.url}/{repo}"})

    def info(self, repo):
        files = [{"rfilename": name} for name in self.server.repos[repo]]
        private = repo in self.server.private
        self._send(
            200, {"id": repo, "sha": self.server.head, "siblings": files, "private": private}
        )

    def tree(self, repo):
        files = self.server.repos[repo].items()
        self._send(
            200,
            [{"type": "file", "path": k, "size": len(v), "oid": _digest(v)[:40]} for k, v in files],
        )

    def resolve(self, repo, name):
        if (content := self.server.repos[repo].get(name)) is None:
            return self._send(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        headers = {"X_Repo_Commit": COMMIT, "ETag": f'"{_digest(content)}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._send(206, content[int(span[1]) : int(span[2]) + 1], **headers)
        if self.command == "GET":
            self.server.log.append(("whole", unquote(self.path)))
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
        files = self.server.repos[repo]
        for line in map(json.loads, self.body.splitlines()):
            key, value = line["key"], line["value"]
            if key == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                files[value["path"]] = self.server.objects[value["oid"]]
            elif key == "deletedFile":
                del files[value["path"]]
        self._send(
            200, {"commitUrl": f"{self.server.url}/{repo}/commit/{COMMIT}", "commitOid": COMMIT}
        )


def _digest(content):
    return hashlib.sha256(content).hexdigest()


_ROUTES = {
    "GET /api/whoami-v2": _Handler.whoami,
    "POST /api/repos/create": _Handler.create,
    "POST /api/validate-yaml": lambda handler: handler._send(200, {}),
    f"GET /api/models/{_REPO}(?:/revision/[^/]+)?": _Handler.info,
    f"GET /api/models/{_REPO}/tree/.+": _Handler.tree,
    f"(?:GET|HEAD) /{_REPO}/resolve/[^/]+/(.+)": _Handler.resolve,
    f"POST /api/models/{_REPO}/preupload/main": _Handler.preupload,
    rf"POST /{_REPO}\.git/info/lfs/objects/batch": _Handler.batch,
    r"PUT /objects/(\w+)": _Handler.put,
    f"POST /api/models/{_REPO}/commit/main": _Handler.commit,
}
