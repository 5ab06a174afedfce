"""Tells a tool's own answer from a framework's refusal to run it.

Frameworks answer a call that never ran in prose, in the place of its result. Taking an ordinary
result for a refusal hides one loss; the opposite mistake pages somebody. So these patterns lean
towards refusal.
"""

import re

from spanguard.facts.model import COMPLAINED, ERRORED, ORDINARY, REFUSED, WITHHELD

_HEAD = 400

_WITHHELD = re.compile(rb"\W*(?:null|redacted|__redacted__|elided|omitted|hidden)?\W*", re.S)
_EMPTY_ANSWERS = (b'""', b"[]", b"{}")
_REFUSED = re.compile(
    rb"unknown (?:tool|function)|no ?such ?(?:tool|function)|unavailable tool|unrecogni[sz]ed"
    rb"|not (?:a valid|an available|a known|a registered) (?:tool|function)"
    rb"|(?:tool|function|action)\b.{0,100}?(?:not (?:be )?(?:found|available|registered|defined"
    rb"|exist|allowed|permitted|supported|part of)|n't (?:exist|defined))"
    rb"|invalid.?(?:tool|input|arg|param|json|function)|validation.?(?:error|fail)"
    rb"|failed (?:to )?(?:validat|pars)|(?:field|argument|parameter|property)s? required"
    rb"|missing (?:\d+ )?required|required (?:\w+ )?(?:field|argument|parameter|property)"
    rb"|unexpected keyword|fix the errors|input should be"
    rb"|denied|rejected|declined|disapproved|not (?:been )?(?:approved|executed|run|confirmed)\b"
    rb"|(?:requires?|awaiting|pending|needs) (?:\w+ )?(?:approval|confirmation)"
    rb"|cancell?ed|skipped|blocked|limit (?:\w+ )?(?:reached|exceeded)|do not (?:call|retry)"
    rb"|structured (?:response|output)|final result processed|output tool",
    re.S,
)
_ERRORED = re.compile(
    rb"(?:error|exception|failed|failure)(?!s?\W{1,4}(?:false|null|none|0|\[\]))|traceback"
    rb"|timed out|try again|could ?n[o']t|unable to"
)
_ABOUT_THE_CALL = re.compile(
    rb"arg|param|input|schema|json|pars|valid|found|unknown|exist|support|disabled|approv|permi"
    rb"|allow|authori|forbid|policy|guard|limit|budget|too many|maximum|abort|interrupt|duplicate"
)
# Each refusal and error above has a word that starts with one of these, or holds one of the
# second kind. Most results have neither, which is far quicker to see than to run the patterns.
_SUSPECT = re.compile(
    rb" (?:no[ ts]|t |un[kare]|inval|valid|fail|requir|should|denied|rejected|declined|disapp"
    rb"|approv|confirm|cancel|skipped|blocked|limit|traceback|timed|try |structured|final|output)"
)
_SUSPECT_INSIDE = (b"rror", b"xception", b"nosuch", b"invalid", b"fail", b"denied")
_WORDS = bytes(c if 97 <= c <= 122 else 32 for c in bytes(range(256)).lower())


def outcome_of(content: bytes, *, flagged: bool = False) -> int:
    """Classify a result's content. `flagged` is for one that its message marks as an error."""
    head = content[:_HEAD].lower()
    if _SUSPECT.search(b" " + head.translate(_WORDS)) or any(
        map(head.__contains__, _SUSPECT_INSIDE)
    ):
        if _REFUSED.search(head):
            return REFUSED
        flagged = flagged or _ERRORED.search(head) is not None
    if flagged:
        return COMPLAINED if _ABOUT_THE_CALL.search(head) else ERRORED
    return WITHHELD if head not in _EMPTY_ANSWERS and _WITHHELD.fullmatch(head) else ORDINARY
