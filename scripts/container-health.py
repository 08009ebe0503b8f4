"""The container's health check. It exits with status 1 on any failure."""

import http.client
import sys

from simonlm.settings import Settings

# The server's own settings give the address, whether it comes from a variable or from /data/.env.
settings = Settings.load()
host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
connection = http.client.HTTPConnection(host, settings.port, timeout=4)
connection.request("GET", "/health")
sys.exit(connection.getresponse().status != 200)
