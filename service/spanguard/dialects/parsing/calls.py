"""What a call's id and name give away, by the conventions of providers and frameworks."""

import re
from functools import lru_cache
from typing import Final

_UUID: Final = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|^[0-9a-f]{32}$", re.I)
_RANDOM_TAIL: Final = re.compile(
    r"(?:^|[_:.-])(?:[^\W_]{16,}|(?=\d*[a-z])(?=[a-z]*\d)[^\W_]{8,})$", re.I
)
_NOT_A_LETTER: Final = re.compile(r"[\W_]+")
_PROVIDER_PREFIX: Final = re.compile(r"(?:call|toolu|tooluse|fc|adk|chatcmpl-tool)[_-]\w")
_SUGGESTIVE_NAME: Final = re.compile(
    r"(?P<handoff>(?i:transfer|hand_?off|delegate)_?(?i:back_?)?(?:to_|To[A-Z])|handoff$)"
    r"|(?P<output>(?i:final_?(?:result|output|response)|structured_?output|json$))"
    r"|(?P<hosted>(?i:(?:web|file|google|x)_?search|web_fetch|code_(?:interpreter|execution)"
    r"|image_generation|url_context|hosted_mcp))"
)


@lru_cache(maxsize=1024)
def is_unique(call_id: str) -> bool:
    """Whether an id looks random, unlike `search:0`, `call_1` or a tool's name."""
    return bool(_RANDOM_TAIL.search(call_id) or _UUID.search(call_id))


def is_from_a_model(call_id: str) -> bool:
    """Whether a provider issued an id. Applications that call a tool themselves use UUIDs."""
    return bool(
        _PROVIDER_PREFIX.match(call_id) or (is_unique(call_id) and not _UUID.search(call_id))
    )


def are_different(one: str, other: str) -> bool:
    """Whether two ids of the same make name different calls. Invented ids are of another make."""
    if is_unique(one) and is_unique(other):
        return one != other and one[:4] == other[:4]
    return (
        one != other and bool(one) and one.rstrip("0123456789") == other.rstrip("0123456789") != ""
    )


def same_name(asked: str, recorded: str) -> bool:
    """Frameworks respell and prefix names: `Ask coworker`, `ask_coworker`, `crew-ask_coworker`."""
    if asked == recorded or not recorded:
        return True
    one, other = (_NOT_A_LETTER.sub("", name).lower() for name in (asked, recorded))
    return bool(one and other) and (one.endswith(other) or other.endswith(one))


def suggested_by(name: str) -> str:
    """Return "handoff", "output" or "hosted" for the name of a tool that may need no span."""
    match = _SUGGESTIVE_NAME.match(name)
    return (match and match.lastgroup) or ""
