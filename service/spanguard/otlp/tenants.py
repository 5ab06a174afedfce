"""The request headers that travel on with the data: those that name a tenant, and those that
only choose a project at the backend.
"""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from spanguard.otlp.errors import Malformed

MAX_VALUE = 256
MAX_PASSED_VALUE = 8192
_VALUE = re.compile(rf"[ -~]{{0,{MAX_VALUE}}}")

Headers = tuple[tuple[str, str], ...]


class Tenant(NamedTuple):
    """Traces are judged by `name`, and batched by `headers`, which may hold a credential."""

    name: str = ""
    headers: Headers = ()

    def __repr__(self) -> str:
        return f"Tenant({self.name!r})"


NO_TENANT = Tenant()


def tenant_of(
    names: Sequence[str], headers: Mapping[str, str], passed: Sequence[str] = ()
) -> Tenant:
    """`names`, `passed` and the keys of `headers` are in lower case."""
    values = tuple([headers.get(name, "") for name in names])
    routing = tuple([(name, headers[name]) for name in passed if headers.get(name)])
    return _tenant(tuple(names), values, routing) if routing or any(values) else NO_TENANT


@lru_cache(maxsize=2048)
def _tenant(names: tuple[str, ...], values: tuple[str, ...], routing: Headers) -> Tenant:
    pairs = tuple((name, value) for name, value in zip(names, values, strict=True) if value)
    for name, value in pairs:
        if not _VALUE.fullmatch(value):
            raise Malformed(f"header {name} must be at most {MAX_VALUE} printable ASCII characters")
    for name, value in routing:
        if len(value) > MAX_PASSED_VALUE:
            raise Malformed(f"header {name} must be at most {MAX_PASSED_VALUE} characters")
    if len(names) > 1:
        values = tuple(value.replace("%", "%25").replace(",", "%2C") for value in values)
    return Tenant(",".join(values) if pairs else "", pairs + routing)
