"""Tells a tool's own answer from a framework's refusal to run it.

Frameworks answer a call that never ran in prose, in the place of its result. Taking an ordinary
result for a refusal hides one loss; the opposite mistake pages somebody. So a result that might be
either is `COMPLAINED`, which is reported and never pages.
"""

import re

from spanguard.model.spans import COMPLAINED, ERRORED, ORDINARY, REFUSED, WITHHELD

_HEAD = 400

_WITHHELD = re.compile(rb"\W*(?:null|redacted|__redacted__|elided|omitted|hidden)?\W*", re.S)
_EMPTY_ANSWERS = (b'""', b"[]", b"{}")
# `"error": null` and `"cancelled": false` say the opposite of their key.
_NEGATED_KEY = re.compile(rb"""\w+\\?["']\s*:\s*(?:false|null|none|0\b|\[\]|\\?"\\?")""")
_REFUSED = re.compile(
    rb"unknown (?:tool|function)|no ?such ?(?:tool|function)|unavailable tool"
    rb"|not (?:a valid|an available|a known|a registered) (?:tool|function)"
    rb"|\b(?:tool|function|action)\b.{0,100}?(?:not (?:be )?(?:found|available|registered|defined"
    rb"|exist|allowed|permitted|supported|part of)|n't (?:exist|defined))"
    rb"|(?:invalid|bad).?(?:tool|input|arg|param|json|function)|validation.?(?:error|fail)"
    rb"|failed (?:to )?(?:validat|pars)|(?:field|argument|parameter|property)s? required"
    rb"|missing (?:\d+ )?required|required (?:\w+ )?(?:field|argument|parameter|property)"
    rb"|unexpected keyword|fix the errors|input should be|denied\W+true"
    rb"|(?:requires?|awaiting|pending|needs) (?:\w+ )?(?:approval|confirmation)"
    rb"|structured (?:response|output)|final result processed|output tool",
    re.S,
)
# These are refusals when they are said of a call, and may be a tool's own result otherwise.
_TURNED_DOWN = re.compile(
    rb"denied|rejected|declined|refused|disapproved|cancell?ed|skipped|blocked|aborted|forbidden"
    rb"|disabled|unauthori[sz]ed|unrecogni[sz]ed|too many|exceeded|limit (?:\w+ )?reached"
    rb"|n[o']t (?:been |want to )?(?:approve|authori|allowed|permitted|execute|run\b|confirm"
    rb"|proceed|call\b|retry)"
)
_THE_CALL = re.compile(rb"\b(?:tool|call|function|user|human|execution)")
_ERRORED = re.compile(
    rb"error|exception|failed|failure|traceback|timed out|try again|could ?n[o']t|unable to"
)
_ABOUT_THE_CALL = re.compile(
    rb"arg|param|input|schema|json|pars|valid|found|unknown|exist|support|approv|permi|allow"
    rb"|authori|policy|guard|limit|budget|maximum|abort|interrupt|duplicate"
)
# Whatever the patterns above match has a word that starts with one of these, or holds one of the
# second kind. Most results have neither, which is far quicker to see than to run the patterns.
_SUSPECT = re.compile(
    rb" (?:no[ ts]|t |un[kare]|bad|valid|requir|should|re[jf]|de[nc]|disa|approv|confirm|cancel"
    rb"|skip|block|abort|forbid|too |exceed|limit|trace|timed|try |could|structured|final|output)"
)
_SUSPECT_INSIDE = (b"error", b"exception", b"nosuch", b"invalid", b"fail")
_WORDS = bytes(c if 97 <= c <= 122 else 32 for c in range(256))


def outcome_of(content: bytes, *, flagged: bool = False) -> int:
    """Classify a result's content. `flagged` is for one that its message marks as an error."""
    head = content[:_HEAD].lower()
    words = b" " + head.translate(_WORDS)
    if _SUSPECT.search(words) or any(map(head.__contains__, _SUSPECT_INSIDE)):
        said = _NEGATED_KEY.sub(b"", head)
        if _REFUSED.search(said):
            return REFUSED
        if _TURNED_DOWN.search(said):
            return REFUSED if _THE_CALL.search(said) else COMPLAINED
        flagged = flagged or _ERRORED.search(said) is not None
    if flagged:
        return COMPLAINED if _ABOUT_THE_CALL.search(head) else ERRORED
    return WITHHELD if head not in _EMPTY_ANSWERS and _WITHHELD.fullmatch(head) else ORDINARY
