"""An image's health check. Any failure is exit status 1."""

import http.client
import os
import sys

port = os.environ.get("SIMONLM_PORT") or os.environ.get("PORT") or 8000
connection = http.client.HTTPConnection("127.0.0.1", int(port), timeout=4)
connection.request("GET", "/health")
sys.exit(connection.getresponse().status != 200)
