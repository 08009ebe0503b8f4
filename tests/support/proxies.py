"""A proxy on loopback that speaks SOCKS5 (RFC 1928 and 1929) and HTTP (RFC 9110) on one port."""

import base64
import select
import socket
import threading
from contextlib import suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit

VARIABLES = [
    spelling
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
    for spelling in (name, name.upper())
]


def behind_the_proxy(url):
    """A loopback server's URL, under a host name that only `ProxyStandIn` can reach."""
    return str(url).replace("127.0.0.1", "far.invalid")


class ProxyStandIn(ThreadingTCPServer):
    """Whatever host it is asked for, it connects to that port on 127.0.0.1.

    `asked` holds ("socks" or "http", host, port) for each connection.
    """

    daemon_threads = True

    def __init__(self, login=None):
        """With `login`, as "user:password", it refuses a client that doesn't give it."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.login, self.asked = login, []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(StreamRequestHandler):
    rbufsize = 0  # The relay reads from the socket, so nothing may wait in a buffer.

    def handle(self):
        with suppress(OSError):
            if self.connection.recv(1, socket.MSG_PEEK) == b"\x05":
                self._socks()
            else:
                self._http()

    def _receive(self, count):
        return self.connection.recv(count, socket.MSG_WAITALL)

    def _receive_length_prefixed(self):
        return self._receive(self._receive(1)[0])

    def _socks(self):
        self._receive(1)
        auth_method = b"\x02" if self.server.login else b"\x00"
        if auth_method not in self._receive_length_prefixed():
            self.wfile.write(b"\x05\xff")
            return
        self.wfile.write(b"\x05" + auth_method)
        if self.server.login:
            self._receive(1)
            accepted = (
                b":".join(
                    [self._receive_length_prefixed(), self._receive_length_prefixed()]
                ).decode()
                == self.server.login
            )
            self.wfile.write(b"\x01\x00" if accepted else b"\x01\x01")
            if not accepted:
                return
        kind = self._receive(4)[3]
        if kind == 3:
            host = self._receive_length_prefixed().decode()
        elif kind == 1:
            host = socket.inet_ntop(socket.AF_INET, self._receive(4))
        else:
            host = socket.inet_ntop(socket.AF_INET6, self._receive(16))
        target = self._connect("socks", host, int.from_bytes(self._receive(2)))
        self.wfile.write(bytes([5, 0 if target else 5, 0, 1]) + bytes(6))
        if target:
            self._relay(target)

    def _http(self):
        if not (first := self.rfile.readline().decode()):
            return
        method, address, version = first.split()
        headers = list(iter(lambda: self.rfile.readline().strip(), b""))
        login = self.server.login and base64.b64encode(self.server.login.encode())
        if login and not any(header.endswith(b"Basic " + login) for header in headers):
            self._answer("407 Proxy Authentication Required")
            return
        url = urlsplit(f"//{address}" if method == "CONNECT" else address)
        if not (target := self._connect("http", url.hostname, url.port or 80)):
            self._answer("502 Bad Gateway")
            return
        if method == "CONNECT":
            self.wfile.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        else:
            path = url._replace(scheme="", netloc="").geturl() or "/"
            kept = [h for h in headers if not h.lower().startswith((b"proxy-", b"connection:"))]
            head = [f"{method} {path} {version}".encode(), *kept, b"Connection: close"]
            target.sendall(b"\r\n".join(head) + b"\r\n\r\n")
        self._relay(target)

    def _answer(self, status):
        head = f"HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
        self.wfile.write(head.encode())

    def _connect(self, protocol, host, port):
        self.server.asked.append((protocol, host, port))
        try:
            return socket.create_connection(("127.0.0.1", port))
        except OSError:
            return None

    def _relay(self, target):
        other = {self.connection: target, target: self.connection}
        with target:
            while True:
                for source in select.select(list(other), [], [])[0]:
                    if not (data := source.recv(2**16)):
                        return
                    other[source].sendall(data)
