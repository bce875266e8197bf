"""Real servers on loopback: a web server that can misbehave, and a stand-in for the Hub."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class WebServer(ThreadingHTTPServer):
    """Serves `files`, bytes by path. Each GET first takes the next of `faults`: a status, "drop" or None."""

    daemon_threads = True

    def __init__(self, files, ranges=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.ranges = files, ranges
        self.faults, self.requests, self.bytes_sent = [], [], 0
        self.status = None
        """If set, the answer to every request."""
        self.authorization, self.has_etags, self.fault_headers = None, True, {}
        self.url = f"http://127.0.0.1:{self.server_address[1]}"

    def answer(self, path):
        """The status, the body and more headers."""
        return (200, self.files[path], {}) if path in self.files else (404, b"", {})

    def handle_error(self, request, client_address):
        """Clients hang up when they have read enough."""


class Hub(WebServer):
    """`files` holds each dataset's files by its id. The real client needs no more than these routes."""

    def answer(self, path):
        route = re.match(
            r"(api/)?datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info|resolve)/[^/]+/?(.*))?$", path
        )
        if not route or route[2] not in self.files:
            return 401, b"", {"X-Error-Code": "RepoNotFound"}
        files, kind, inner = self.files[route[2]], route[3], route[4]
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        headers = {"X-Repo-Commit": commit}
        missing = 404, b"", {**headers, "X-Error-Code": "EntryNotFound"}
        if kind == "resolve":
            return (200, files[inner], headers) if inner in files else missing
        if kind not in ("tree", "paths-info"):
            return 200, json.dumps({"id": route[2], "sha": commit, "siblings": []}).encode(), headers
        entries = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        folders = {name.rpartition("/")[0] for name in files} - {""}
        entries += [{"type": "directory", "path": name, "oid": commit} for name in folders]
        if kind == "tree" and inner:
            entries = [entry for entry in entries if entry["path"].startswith(inner + "/")]
        return (200, json.dumps(entries).encode(), headers) if entries else missing


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        server.requests.append((self.command, self.path))
        form = unquote(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        fault = server.faults.pop(0) if server.faults and self.command == "GET" else None
        status, body, headers = server.answer(unquote(self.path.partition("?")[0]).lstrip("/"))
        if "paths-info" in self.path and status == 200:
            asked = re.findall(r"paths=([^&]*)", form)
            body = json.dumps([entry for entry in json.loads(body) if entry["path"] in asked]).encode()
        if server.authorization not in (None, self.headers.get("Authorization")):
            status, body = 401, b""
        if server.status or isinstance(fault, int):
            status, body, headers = server.status or fault, b"", dict(server.fault_headers)
        if server.has_etags:
            headers["ETag"] = f'"{hash(body) & 0xFFFFFFFF:x}"'
        asked = re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if status == 200 and asked and server.ranges:
            start, stop = int(asked[1]), min(int(asked[2] or len(body)) + 1, len(body))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(body)}"
            status, body = 206, body[start:stop]
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if fault == "drop":
            body, self.close_connection = body[: len(body) // 2], True
        if self.command != "HEAD":
            with suppress(ConnectionError):
                self.wfile.write(body)
                server.bytes_sent += len(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def running(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
