"""ZeroGPU's device API on loopback, answering as the `spaces` package's client expects."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


class DeviceApi(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls = []
        self.quota_spent = self.reuses_workers = False
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def values(self, path, key):
        return [query.get(key) for called, query in self.calls if called == path]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        address, api = urlsplit(self.path), self.server
        api.calls.append((address.path, dict(parse_qsl(address.query))))
        status = 200
        body = {"idle": api.reuses_workers, "nvidiaIndex": 0, "nvidiaUUID": "u", "allowToken": "t"}
        if address.path == "/schedule" and api.quota_spent:
            status, body = 429, {"left": 0, "wait": 90}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(data := json.dumps(body).encode()))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
