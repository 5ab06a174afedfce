"""Loads the PEM files that settings name, so that a wrong one stops the start."""

import ssl

from spanguard.settings.load import SettingError


def context(*, server: bool, ca: str, cert: str, key: str, settings: str) -> ssl.SSLContext:
    """`settings` is the prefix of the flags, for errors."""
    if bool(cert) != bool(key):
        raise SettingError(f"{settings}-cert and {settings}-key go together")
    purpose = ssl.Purpose.CLIENT_AUTH if server else ssl.Purpose.SERVER_AUTH
    try:
        made = ssl.create_default_context(purpose, cafile=ca or None)
    except OSError as error:
        raise SettingError(f"cannot load the CA certificate {ca}: {error.strerror}") from None
    if ca:
        # Python 3.13 refuses a CA without a key usage, as `openssl req -x509` makes one. gRPC, Go
        # and earlier Pythons accept it, and the user has named this very file.
        made.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if server and ca:
        made.verify_mode = ssl.CERT_REQUIRED
    try:
        if cert:
            made.load_cert_chain(cert, key, password=b"")
    except OSError as error:
        raise SettingError(
            f"cannot load {settings}-cert {cert} with {settings}-key {key}: {error.strerror}"
        ) from None
    return made
