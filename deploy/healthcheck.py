"""The image's health check. It exits with 0 if the hop in this container answers.

It does not ask /readyz, which fails on a full disk: some engines replace an unhealthy container.
"""

import http.client
import os
import ssl
import sys

host, _, port = os.environ["SPANGUARD_ADMIN_LISTEN"].rpartition(":")
host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)
connection = http.client.HTTPConnection(f"{host}:{port}", timeout=4)
if certificate := os.environ.get("SPANGUARD_TLS_CERT"):
    # The certificate names the service, not loopback, so it is trusted as it is.
    context = ssl.create_default_context(cafile=certificate)
    context.check_hostname = False
    context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
    connection = http.client.HTTPSConnection(f"{host}:{port}", timeout=4, context=context)
connection.request("GET", "/healthz")
sys.exit(connection.getresponse().status != 200)
