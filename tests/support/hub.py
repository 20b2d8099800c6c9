"""A stand-in for the Hugging Face hub, on loopback. The real client library talks to it."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_LISTING = re.compile(r"/api/models/([^/]+/[^/]+)/tree/([^/?]+).*")


class Hub:
    def __init__(self):
        self.commits, self.references = {}, {}  # by repository and name
        self.failures = {}  # a status and an error code, by file name or "*"
        self.downloads = []
        self.dropped_headers = set()  # as by a mirror

    def publish(self, repo, folder, branch="main"):
        commit = hashlib.sha1(f"{repo}{len(self.commits)}".encode()).hexdigest()
        self.commits[repo, commit] = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.references |= {(repo, branch): commit, (repo, commit): commit}
        return commit

    def answer(self, method, path):
        """A status, headers and a body."""
        if not (match := _FILE.fullmatch(path) or _LISTING.fullmatch(path)):
            return 404, {}, b""
        repo, revision, *name = match.groups()
        name = next(iter(name), None)
        commit = self.references.get((repo, revision))
        if failure := self.failures.get(name) or self.failures.get("*"):
            return failure[0], {"X-Error-Code": failure[1]}, b""
        if commit is None:
            known = any(each == repo for each, _ in self.references)
            return 404, {"X-Error-Code": "RevisionNotFound" if known else "RepoNotFound"}, b""
        files = self.commits[repo, commit]
        if name is None:
            listing = [{"type": "file", "path": each, "size": 1, "oid": "0"} for each in files]
            return 200, {}, json.dumps(listing).encode()
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        self.downloads += [name] * (method == "GET")
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[name]).hexdigest()}, files[name]


@contextmanager
def serving_hub():
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(self.command, self.path)
            self.send_response_only(status)
            for name, value in (headers | {"Content-Length": str(len(body))}).items():
                if name not in hub.dropped_headers:
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        hub.url = f"http://127.0.0.1:{server.server_port}"
        yield hub
        server.shutdown()
