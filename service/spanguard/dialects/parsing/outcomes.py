"""Tells a tool's own answer from a refusal to run it.

Only a framework's known refusal excuses a call. Any other text might be the tool's own or an
application's refusal, so words can make a loss unconfirmed, which is reported and never pages.
"""

import re

from spanguard.dialects.parsing.refusals import is_refusal
from spanguard.model.spans import COMPLAINED, ERRORED, ORDINARY, REFUSED, WITHHELD

_HEAD = 400
_ESCAPE = re.compile(r"\\+(?:u([0-9a-fA-F]{4})|[nrt])")
_WITHHELD = re.compile(r"\W*(?:null|redacted|__redacted__|elided|omitted|hidden)?\W*", re.S)
_EMPTY_ANSWERS = ('""', "[]", "{}")
# `"error": null` and `"cancelled": false` say the opposite of their key.
_NEGATED_KEY = re.compile(r"""\w+\\?["']\s*:\s*(?:false|null|none|0\b|\[\]|\\?"\\?")""")
_TURNED_DOWN = (
    *("denied", "reject", "declin", "refus", "disapprov", "unapprov", "cancel", "skipp", "block"),
    *("abort", "forbid", "disabled", "unauthori", "unrecogni", "too many", "exceeded", "limit r"),
    *(
        "unknown tool",
        "unknown func",
        "no such",
        "nosuch",
        "unavailable tool",
        "invalid",
        "malformed",
    ),
    *("validation", "missing", "unexpected", "approval", "confirmation", "output tool"),
    *("bad arg", "bad input", "bad param"),
    # German, Dutch, Spanish, Portuguese, Italian, Polish, Swedish and Turkish.
    *("abgelehnt", "verweiger", "abgebrochen", "nicht ", "geweigerd", "afgewezen", "rechaz"),
    *("denegad", "negad", "recusad", "rejeit", "rejet", "rifiut", "negat", "annul", "odrzuc"),
    *("odmow", "odmów", "nekad", "avvisa", "reddedil"),
    *("отклон", "отказ", "запрещ", "отмен", "拒绝", "拒絕", "拒否", "却下", "取消", "거부", "거절"),
)
_NOT_DONE = re.compile(
    r"n[o']t (?:been |be |want to |a |an )?(?:approv|authori|allow|permit|execut|run\b|confirm"
    r"|proceed|call\b|retry|valid|known|regist|defined|part of)"
    r"|\b(?:tool|function|action)\b.{0,100}?n[o']t (?:be )?(?:found|available|exist|supported)"
)
_ERRORED = (
    *("error", "exception", "fail", "traceback", "timed out", "try again", "could not"),
    *("couldn't", "unable to", "fehler", "erreur", "ошибка", "错误", "エラー"),
)
_ABOUT_THE_CALL = re.compile(
    r"arg|param|input|schema|json|pars|valid|found|unknown|exist|support|approv|permi|allow"
    r"|authori|policy|guard|limit|budget|maximum|interrupt|duplicate|required"
)


def outcome_of(content: bytes, *, flagged: bool = False) -> int:
    """Classify a result's content. `flagged` is for one that its message marks as an error."""
    head = content[:_HEAD].decode(errors="ignore")
    if "\\" in head:
        head = _ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else " ", head)
    if is_refusal(head):
        return REFUSED
    said = head.lower()
    said = _NEGATED_KEY.sub("", said) if ":" in said and "{" in said else said
    has = said.__contains__
    if any(map(has, _TURNED_DOWN)) or ((has("not ") or has("n't ")) and _NOT_DONE.search(said)):
        return COMPLAINED
    if flagged or any(map(has, _ERRORED)):
        return COMPLAINED if _ABOUT_THE_CALL.search(said) else ERRORED
    return WITHHELD if said not in _EMPTY_ANSWERS and _WITHHELD.fullmatch(said) else ORDINARY
