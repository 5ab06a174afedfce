"""The image's health check. It exits with 0 if the hop in this container is ready."""

import http.client
import os
import ssl
import sys

port = int(os.environ["SPANGUARD_ADMIN_LISTEN"].rpartition(":")[2])
connection = http.client.HTTPConnection("127.0.0.1", port, timeout=4)
if certificate := os.environ.get("SPANGUARD_TLS_CERT"):
    # The certificate names the service, not loopback, so it is trusted as it is.
    context = ssl.create_default_context(cafile=certificate)
    context.check_hostname = False
    context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
    connection = http.client.HTTPSConnection("127.0.0.1", port, timeout=4, context=context)
connection.request("GET", "/readyz")
sys.exit(connection.getresponse().status != 200)
