"""What a call's id and name give away, by the conventions of providers and frameworks."""

import re
from functools import lru_cache
from typing import Final

_UUID: Final = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|^[0-9a-f]{32}$", re.I)
_RANDOM_TAIL: Final = re.compile(
    r"(?:^|[_:.-])(?:[^\W_]{16,}|(?=\d*[a-z])(?=[a-z]*\d)[^\W_]{8,})$", re.I
)
_BETWEEN_WORDS: Final = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")
PROVIDER_CALLS: Final = frozenset(("server_tool_call", "server_tool_use", "mcp_tool_use"))
_PROVIDER_RUN_ID: Final = re.compile(r"(?:srvtoolu|mcptoolu)_|(?:ws|fs|ci|ig|mcp)_[0-9a-f]{16,}$")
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


def is_run_by_provider(kind: object, call_id: str) -> bool:
    """Whether a call's type or id is one that OpenAI or Anthropic gives the tools that it runs."""
    return kind in PROVIDER_CALLS or bool(_PROVIDER_RUN_ID.match(call_id))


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
    one, other = _endings(asked), _endings(recorded)
    return bool(one and other) and (one[0] in other or other[0] in one)


@lru_cache(maxsize=1024)
def _endings(name: str) -> list[str]:
    """Return a name's letters from the start of each of its words."""
    words = [word.lower() for word in _BETWEEN_WORDS.split(name) if word]
    return ["".join(words[n:]) for n in range(len(words))]


def suggested_by(name: str) -> str:
    """Return "handoff", "output" or "hosted" for the name of a tool that may need no span."""
    match = _SUGGESTIVE_NAME.match(name)
    return (match and match.lastgroup) or ""
