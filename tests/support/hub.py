"""A stand-in for the Hugging Face Hub on loopback, answering as huggingface_hub expects."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        """name -> {file: bytes}, or an HTTP status to refuse with"""
        self.gates = {}
        """name -> the token that opens it"""
        self.claimed_size = None
        self.downloads = []
        self.requests = 0
        self.open = threading.Event()
        self.open.set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self.open.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        found = re.fullmatch(r"(?:/api/models)?/(.+?/.+?)/(tree|resolve)/[^/]+/?(.*)", path)
        name, action, file = found.groups() if found else ("", "", "")
        files = hub.repositories.get(name)
        if files is None:
            return self._send(401, {"X-Error-Code": "RepoNotFound"})
        if isinstance(files, int):
            return self._send(files)
        if action == "tree":
            listing = [{"type": "file", "path": f, "size": 1, "oid": COMMIT} for f in files]
            return self._send(200, body=json.dumps(listing).encode())
        if name in hub.gates and self.headers["Authorization"] != f"Bearer {hub.gates[name]}":
            return self._send(401, {"X-Error-Code": "GatedRepo"})
        if file not in files:
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(files[file]).hexdigest()}"'}
        if hub.claimed_size:
            headers["X-Linked-Size"] = str(hub.claimed_size)
        if self.command == "GET":
            hub.downloads.append(file)
            hub.open.wait()
        return self._send(200, headers, files[file])

    do_HEAD = do_GET

    def _send(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
