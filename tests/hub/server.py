"""A stand-in for the Hugging Face Hub on loopback, which the real client talks to.

Its routes, headers and error codes are those that the client's source reads.
"""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from vla_rl.hub import forget_repositories

_API = re.compile(r"/api/(?P<kind>model|dataset)s/(?P<name>[^/]+/[^/]+)(/(?P<route>revision|tree)/(?P<revision>.+))?")
_FILE = re.compile(r"/((?P<kind>dataset)s/)?(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")
_PAGE = 20


@dataclass
class Repo:
    commits: dict = field(default_factory=dict)  # each a dict of contents by path
    refs: dict = field(default_factory=dict)
    gated: bool = False
    accepted: bool = False


@dataclass(frozen=True)
class Request:
    route: str  # revision, tree, head, range or file
    name: str
    file: str | None


class StandInHub:
    """Within it, this process's client is online, and caches in `cache`. `variables` do the same for a child.

    `faults` answer the next requests in turn: a status, (status, headers), "drop", "hang", or None for no fault.
    """

    def __init__(self, monkeypatch, cache):
        self.repos, self.requests, self.faults = {}, [], []
        self._patch, self._cache, self._closed = monkeypatch, cache, threading.Event()

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{self._server.server_port}"
        self.variables = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(self._cache), "HF_HUB_OFFLINE": "0"}
        self.variables |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        self._patch.setenv("no_proxy", "127.0.0.1")
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(self._cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            self._patch.setattr(f"huggingface_hub.constants.{name}", value)
        self._reconnect()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()
        self._patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        self._reconnect()

    def _reconnect(self):
        from huggingface_hub import close_session

        close_session()
        forget_repositories()

    def push(self, name, files, kind="model", tag=None):
        """Make a folder, or contents by path, the head of `main`. Returns the commit."""
        if not isinstance(files, dict):
            files = {p.relative_to(files).as_posix(): p.read_bytes() for p in files.rglob("*") if p.is_file()}
        repo = self.repos.setdefault((kind, name), Repo())
        commit = hashlib.sha1(f"{name} {len(repo.commits)}".encode()).hexdigest()
        repo.commits[commit] = files
        repo.refs |= {"main": commit, tag or "main": commit}
        return commit

    def gate(self, name, kind="model", accepted=False):
        self.repos[kind, name].gated, self.repos[kind, name].accepted = True, accepted

    def downloaded(self, name):
        """The files that have been transferred whole."""
        return {each.file for each in self.requests if (each.route, each.name) == ("file", name)}

    def count(self, route):
        return sum(each.route == route for each in self.requests)


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        if not (match := _API.fullmatch(url.path) or _FILE.fullmatch(url.path)):
            return self.answer(404)
        parts = {key: unquote(value) for key, value in match.groupdict().items() if value}
        name, file = parts["name"], parts.get("file")
        transfer = "head" if self.command == "HEAD" else "range" if "Range" in self.headers else "file"
        route = transfer if file else parts.get("route", "revision")
        hub.requests.append(Request(route, name, file))
        if fault := hub.faults and hub.faults.pop(0):
            return self.fail(fault)

        if (repo := hub.repos.get((parts.get("kind", "model"), name))) is None:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        revision = parts.get("revision", "main")
        if (commit := repo.refs.get(revision, revision)) not in repo.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if route == "revision":
            return self.answer(200, body=json.dumps({"id": name, "sha": commit, "gated": repo.gated and "manual"}))
        if route == "tree":
            return self.list(repo, commit, url)
        return self.send_file(repo, commit, file)

    def list(self, repo, commit, url):
        start = int(parse_qs(url.query).get("cursor", ["0"])[0])
        hidden = {"xetHash": "*" * 64} if repo.gated and not repo.accepted else {}
        entries = [
            {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest(), **hidden}
            for path, content in repo.commits[commit].items()
        ]
        following = f'<{self.server.hub.variables["HF_ENDPOINT"]}{url.path}?cursor={start + _PAGE}>; rel="next"'
        headers = {"Link": following} if start + _PAGE < len(entries) else {}
        self.answer(200, headers, json.dumps(entries[start : start + _PAGE]))

    def send_file(self, repo, commit, file):
        if repo.gated and not repo.accepted:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if (content := repo.commits[commit].get(file)) is None:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, headers, content[int(part[1]) : int(part[2]) + 1])
        return self.answer(200, headers, content)

    def fail(self, fault):
        if fault == "hang":
            self.server.hub._closed.wait()
        elif fault != "drop":
            self.answer(*(fault if isinstance(fault, tuple) else (fault,)))

    def answer(self, status, headers=None, body=b""):
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
