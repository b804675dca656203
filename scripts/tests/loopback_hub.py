"""As much of the Hub as uploading and loading a kernel need, on this machine, with faults to order."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_loopbackOnlyToken"


def sha1(data):
    return hashlib.sha1(data).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.branches = {}  # repo -> branch -> commit
        self.commits = {sha1(b""): {}}  # commit -> path -> bytes
        self.private = set()
        self.requests = []
        self.fault = None  # (a part of the path, "drop before", "drop after" or a status), for one request

    def files(self, repo, revision):
        return self.commits[self.branches[repo].get(revision, revision)]

    def environment(self, home):
        return {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": TOKEN,
            "HF_HOME": str(home),
            "KERNELS_CACHE": str(home / "kernels"),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }


@contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        self.body, self.query = self.rfile.read(int(self.headers.get("Content-Length", 0))), parse_qs(url.query)
        hub.requests.append(f"{self.command} {url.path}")
        fault = None
        if hub.fault and hub.fault[0] in url.path:
            (_, fault), hub.fault = hub.fault, None
        login = self.headers.get("Authorization")
        if fault == "drop before":
            return
        if isinstance(fault, int) or (login != f"Bearer {TOKEN}" and (login or self.command == "POST")):
            return self.reply(fault or 401, {"error": f"Refused {login}"})  # a server that is careless with tokens
        try:
            answer = self.answer(url.path)
        except KeyError:
            answer = 404, {"error": "Not found"}
        if fault != "drop after":
            self.reply(*answer)

    do_HEAD = do_POST = do_GET

    def reply(self, status, body, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), "Content-Type": "application/json", **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data * (self.command != "HEAD"))

    def answer(self, path):
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        if path == "/api/validate-yaml":
            return 200, {}
        match = re.fullmatch(r"(?:/api)?/kernels/([^/]+/[^/]+)(?:/([\w-]+))?(?:/([^/]+))?(?:/(.*))?", path)
        repo, action, revision, rest = (unquote(part or "") for part in match.groups()) if match else ("",) * 4
        self.repo, self.branches = repo, self.server.branches[repo]
        actions = {"": self.info, "revision": self.info}
        actions |= {name: getattr(self, name) for name in ("refs", "branch", "preupload", "commit", "tree", "resolve")}
        return actions[action](revision or "main", rest)

    def create(self, request):
        repo, hub = f"{request['organization']}/{request['name']}", self.server
        if request["type"] != "kernel":
            return 400, {"error": "Not a kernel"}
        if repo in hub.branches:
            return 409, {"url": f"{hub.url}/kernels/{repo}", "error": "It exists"}
        hub.branches[repo] = {"main": sha1(b"")}
        hub.private |= {repo} if request.get("visibility") == "private" else set()
        return 200, {"url": f"{hub.url}/kernels/{repo}"}

    def info(self, revision, _):
        return 200, {
            "id": self.repo,
            "sha": self.branches.get(revision, revision),
            "private": self.repo in self.server.private,
        }

    def refs(self, *_):
        branches = [{"name": b, "ref": f"refs/heads/{b}", "targetCommit": c} for b, c in self.branches.items()]
        return 200, {"branches": branches, "tags": [], "converts": []}

    def branch(self, name, _):
        if name in self.branches:
            return 409, {"error": "It exists"}
        self.branches[name] = self.branches["main"]
        return 200, {}

    def preupload(self, *_):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        return 200, {"files": [{"path": path, "uploadMode": "regular", "shouldIgnore": False} for path in paths]}

    def commit(self, branch, _):
        files = dict(self.server.commits[self.branches[branch]])
        for line in map(json.loads, self.body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        commit = self.branches[branch] = sha1(self.branches[branch].encode() + self.body)
        self.server.commits[commit] = files
        return 200, {"commitUrl": f"{self.server.url}/kernels/{self.repo}/commit/{commit}", "commitOid": commit}

    def tree(self, revision, folder):
        entries, recursive = {}, self.query.get("recursive", [""])[0].lower() in ("true", "1")
        for path, data in self.server.files(self.repo, revision).items():
            parts = path.split("/")
            for depth in range(1, len(parts) + 1):
                name, parent = "/".join(parts[:depth]), "/".join(parts[: depth - 1])
                if parent == folder or (recursive and f"{parent}/".startswith(f"{folder}/".lstrip("/"))):
                    kind = "file" if name == path else "directory"
                    entries[name] = {"type": kind, "path": name, "oid": sha1(data), "size": len(data)}
        return 200, list(entries.values())

    def resolve(self, revision, path):
        commit = self.branches.get(revision, revision)
        if (data := self.server.commits[commit].get(path)) is None:
            return 404, {"error": "No such file"}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        return 200, data, {"ETag": f'"{sha1(data)}"', "X-Repo-Commit": commit}
