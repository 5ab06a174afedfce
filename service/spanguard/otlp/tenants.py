"""A tenant is the value of the configured headers, which travel on with its data."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from spanguard.otlp.errors import Malformed

MAX_VALUE = 256
_VALUE = re.compile(rf"[ -~]{{0,{MAX_VALUE}}}")


class Tenant(NamedTuple):
    name: str = ""
    headers: tuple[tuple[str, str], ...] = ()


NO_TENANT = Tenant()


def tenant_of(names: Sequence[str], headers: Mapping[str, str]) -> Tenant:
    """`names` and the keys of `headers` are in lower case."""
    values = tuple([headers.get(name, "") for name in names])
    return _tenant(tuple(names), values) if any(values) else NO_TENANT


@lru_cache(maxsize=2048)
def _tenant(names: tuple[str, ...], values: tuple[str, ...]) -> Tenant:
    pairs = tuple((name, value) for name, value in zip(names, values, strict=True) if value)
    for name, value in pairs:
        if not _VALUE.fullmatch(value):
            raise Malformed(f"header {name} must be at most {MAX_VALUE} printable ASCII characters")
    if len(names) == 1:
        return Tenant(values[0], pairs)
    return Tenant(
        ",".join(value.replace("%", "%25").replace(",", "%2C") for value in values), pairs
    )
