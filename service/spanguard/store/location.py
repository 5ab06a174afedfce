"""Where the store is. This is checked at the start, without loading a database library."""

import re
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote

from spanguard.settings.load import SettingError
from spanguard.settings.units import Secret

_URL = re.compile(r"postgres(?:ql)?(?:\+psycopg)?://((?:[^@/]*@)?[^@?]*(?:\?.*)?)", re.I | re.S)
_PASSWORD = re.compile(r"://[^:@/]*:([^@/]+)@|[?&](?:ssl)?password=([^&]+)")

# A SQLite file, or a PostgreSQL URL.
Location = Path | Secret


def postgres_url(written: str) -> Secret:
    # With a bare @ or / in the password, the driver would quote the rest of it as a host's name.
    match = _URL.fullmatch(written)
    if match is None or "@" in re.sub(r"^[^@/]*@|[?&]\w+=[^&]*", "", match[1]):
        raise SettingError(
            "--store must be a URL such as postgresql://user:password@host/database, with any "
            "@, / or % in the password percent-encoded; leave it out for SQLite"
        )
    if find_spec("psycopg") is None:
        raise SettingError(
            "--store needs the PostgreSQL driver; install spanguard with its `postgres` extra"
        )
    return Secret(f"postgresql://{match[1]}")


def without_password(text: str, location: Location) -> str:
    if isinstance(location, Secret):
        for match in _PASSWORD.finditer(location):
            password = match[1] or match[2]
            text = text.replace(password, "***").replace(unquote(password), "***")
    return text
