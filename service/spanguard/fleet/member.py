"""One replica's part in the fleet, without sockets or clocks.

- Posts travel through the database to whoever watches their keys, so the checks join across
  replicas as they do within one.
- A finding that is due is first asked about, in a bulletin. It is raised once every other replica
  has answered that bulletin, which a replica does only when it has shared all that it knew.
- Without those answers in time, the trace is judged as under the hop's own trouble, and its
  spans leave. The question stands, and the trace is judged again when the answers come.
- A trace of which another replica has a part is `split`, and absence in it proves nothing.
"""

import math
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Final

from msgspec import Struct

from spanguard.checks import joins
from spanguard.checks.case import Blind
from spanguard.checks.catalogue import PARENT_MISSING
from spanguard.checks.report import Finding, Report
from spanguard.fleet import splits
from spanguard.fleet.mirror import Mirror
from spanguard.fleet.rounds import Bulletin, Reply, Round
from spanguard.window.decisions import Decisions, decide
from spanguard.window.dossier import Dossier
from spanguard.window.window import Window

# How long past its grace a finding waits for answers, and with it the spans that it would mark.
PATIENCE: Final = 5.0
# News is acted on within half a second, and what comes of it belongs to the answer.
_DIGESTION: Final = 0.7
# After an outage, replicas that the database has never seen get this long to join.
_REJOIN: Final = 3.0
# gRPC waits longer to reconnect the longer a replica was away, up to this.
_MAX_BACKOFF: Final = 120.0
_SWEEP_EVERY: Final = 10.0
# How many traces one round judges early, wakes or asks about, which bounds how long intake waits.
_STEP: Final = 1000
_MAX_HINTS: Final = 20_000


class _Question(Struct, gc=False):
    asked_at: float
    # The bulletin that carried it.
    number: float = math.inf
    # Whether the trace has been judged without the answers.
    overdue: bool = False


class Member:
    def __init__(self, window: Window, replica: int, grace: float, memory: int, now: float) -> None:
        self._window = window
        self._examiner = examiner = window.examiner
        self._replica = replica
        self._grace = grace
        self.mirror = Mirror(examiner, memory)
        # In the order of asking.
        self._questions: dict[bytes, _Question] = {}
        self._sent: list[_Question] = []
        # Traces that are about to be judged: those with their answers, and those found split.
        self._cleared: dict[bytes, float] = {}
        self._split: set[bytes] = set()
        self._seen: set[bytes] = set()
        self._bulletin = Bulletin()
        self._previewed: dict[bytes, tuple[float, float]] = {}
        self._cursor: int | None = None
        self._answered = 0
        # When each bulletin that has been read counts as answered.
        self._ripening: deque[tuple[float, int]] = deque()
        self._latest = Reply(0, 0)
        self._failing = self._caught_up = self._unripe = self.behind = False
        self._swept_at = now
        # After a restart, senders have yet to deliver what they held back.
        self._ready_at = examiner.started_at + grace if examiner.started_at > now else now
        self._counts = dict.fromkeys(("posts", "split_traces", "unanswered_traces"), 0)
        for key, tie in examiner.ties.items():
            if joins.ANSWERS in tie.watches:
                self._questions[key] = _Question(now, overdue=True)
        examiner.peers = self

    # ---- Judging ----

    def apart(self, key: bytes, dossier: Dossier, now: float, *, final: bool) -> str:
        if key in self._seen:
            self._seen.remove(key)
            dossier.seen_before = True
        if not dossier.split and (
            key in self._split
            or splits.has_other_parts(key, self._replica, self._examiner.knowledge)
        ):
            dossier.split = not splits.is_backfill(dossier)
            self._counts["split_traces"] += dossier.split
        self._split.discard(key)
        if dossier.split:
            self._questions.pop(key, None)
            return "split"
        if dossier.raised and self.mirror.has_forgotten(key):
            # Its findings may rest on other replicas' posts, which no restart keeps.
            self._questions.setdefault(key, _Question(now)).overdue = True
        question = self._questions.get(key)
        if question is not None and (question.overdue or now >= self._deadline(question)):
            self._counts["unanswered_traces"] += not question.overdue
            question.overdue = True
            return "hop_trouble"
        if self.mirror.lacks_room_for(key):
            return "hop_trouble"
        # The rest of a trace that has stayed unfinished may have gone with a replica.
        return "hop_trouble" if final and self._latest.gone else ""

    def decide(
        self,
        key: bytes,
        dossier: Dossier,
        report: Report,
        now: float,
        grace: float,
        blind: Blind,
        explain: Callable[[Finding], str],
        apart: str,
    ) -> Decisions:
        cleared = self._cleared.pop(key, -math.inf)
        if not report.whole and splits.is_backfill(dossier):
            report.posts, report.unfinished = [], False
            return Decisions([])
        splits.extend(key, dossier, report, self._replica, self._examiner.knowledge)
        if not self.mirror.note(key, report):
            cleared = -math.inf
        if apart:
            # What has waited its time as one kind of finding does not wait again as another.
            waited = any(since + grace <= now for since in dossier.doubts.values())
            grace, cleared = 0 if waited else grace, math.inf
            blind = _always if apart == "hop_trouble" else blind
        decisions = decide(dossier, report, now, grace, blind, explain, cleared)
        question = self._questions.get(key)
        if question is not None and question.overdue:
            report.watches.append(joins.ANSWERS)
            if decisions.raised:
                del self._questions[key]
                self._questions[key] = _Question(now, overdue=True)
        elif decisions.next_due <= now:
            question = self._questions.setdefault(key, _Question(now))
            decisions.next_due = max(now, self._deadline(question))
        elif not decisions.pending:
            self._questions.pop(key, None)
        if not dossier.split and (report.unfinished or decisions.pending):
            self._look_for_parts(key, dossier, report, decisions)
        return decisions

    def _look_for_parts(
        self, key: bytes, dossier: Dossier, report: Report, decisions: Decisions
    ) -> None:
        if not report.whole:
            self._hint(self._bulletin.asked, key)
        lacking = any(finding.kind == PARENT_MISSING.name for finding in decisions.pending)
        if lacking and self._latest.gone:
            dossier.seen_before = True
        elif not dossier.seen_before and (lacking or splits.has_only_tools(dossier, report)):
            self._hint(self._bulletin.sought, key)

    def _deadline(self, question: _Question) -> float:
        """While older questions go unanswered, a new one is not waited for either."""
        oldest = next(iter(self._questions.values()))
        return question.asked_at if self._failing else oldest.asked_at + PATIENCE

    def _hint(self, keys: list[bytes], key: bytes) -> None:
        if len(keys) < _MAX_HINTS:
            keys.append(key)

    # ---- Rounds ----

    def prepare(self, now: float, *, stopping: bool = False) -> Round:
        """Return the next round. Its outcome goes to `receive` or `failed` before another."""
        mirror, questions = self.mirror, self._questions
        if now >= self._swept_at + _SWEEP_EVERY:
            self._sweep(now)
        previewed_all = stopping or self._preview(now)
        posts, wanted = mirror.take_posts(), mirror.wanted()
        bulletin, self._bulletin = self._bulletin, Bulletin()
        unsent = (key for key, question in questions.items() if question.number == math.inf)
        asked = [] if mirror.unshared else list(islice(unsent, _STEP * 5))
        bulletin.asked = list({*bulletin.asked, *asked})
        self._sent = [questions[key] for key in asked]
        self._caught_up = (
            previewed_all and not mirror.unshared and len(wanted) == len(mirror.unread)
        )
        if self._caught_up and self._is_ready(now) and not stopping:
            while self._ripening and self._ripening[0][0] <= now:
                self._answered = self._ripening.popleft()[1]
        return Round(self._cursor, self._answered, posts, bulletin, wanted)

    def _is_ready(self, now: float) -> bool:
        """Whether this replica has seen all that it should have by now."""
        if self._examiner.trouble.refused_since(now - self._grace):
            return False
        return now >= self._ready_at

    def _preview(self, now: float) -> bool:
        """Judge the traces that are held for long, so that their strays are shared in time."""
        lag, before, due = self._grace / 4, self._previewed, []
        self._previewed = {}
        for trace in [
            t for t in self._window.traces.values() if t.dossier and t.first <= now - lag
        ]:
            assert trace.dossier is not None
            mark = self._previewed[trace.key] = before.get(trace.key, (-math.inf, -math.inf))
            # One that has a root is judged anyway, unless it keeps growing.
            waiting = trace.rooted and trace.first > now - 2 * lag
            changed = trace.dossier.last > mark[0] and trace.dossier.last >= trace.dossier.examined
            if changed and not waiting and now >= max(mark[1] + lag, trace.rest_until):
                due.append((trace, trace.dossier.last))
        for trace, last in due[:_STEP]:
            self._previewed[trace.key] = last, now
            self._window.preview(trace, now)
        return len(due) <= _STEP

    def _sweep(self, now: float) -> None:
        self._swept_at = now
        self.mirror.sweep()
        ties = self._examiner.ties
        self._questions = {key: q for key, q in self._questions.items() if ties.get(key)}
        self._cleared = {key: at for key, at in self._cleared.items() if ties.get(key)}
        self._split = set(filter(self._knows, self._split))
        self._seen = set(filter(self._knows, self._seen))

    def _knows(self, key: bytes) -> bool:
        trace = self._window.traces.get(key)
        return (
            trace is not None and trace.dossier is not None
        ) or key in self._examiner.shelf.index

    def failed(self, sent: Round, now: float) -> None:
        self._failing, self.behind = True, False
        self._ready_at = max(self._ready_at, now + _REJOIN)
        self.mirror.unshared.update(dict.fromkeys(sent.posts, True))
        for name in ("asked", "sought", "seen"):
            keys = {*getattr(sent.bulletin, name), *getattr(self._bulletin, name)}
            setattr(self._bulletin, name, list(islice(keys, _MAX_HINTS)))

    def receive(self, sent: Round, reply: Reply, now: float) -> None:
        examiner, mirror = self._examiner, self.mirror
        self._counts["posts"] += sum(map(len, sent.posts.values()))
        for question in self._sent:
            question.number = reply.number
        mirror.receive(reply)
        self._ready_at += min(reply.away, _MAX_BACKOFF)
        # The first reply names every lapse, and old ones matter only to questions from before.
        if reply.lapsed - self._latest.lapsed and (self._cursor is not None or self._questions):
            # Whatever is in doubt now may have been waiting for something that will never come.
            examiner.trouble.refused_at = now
        if reply.estranged and self._cursor is not None:
            mirror.begin_again()
            self._answered, self._caught_up = 0, False
            self._ready_at = max(self._ready_at, now + _REJOIN)
            self._ripening.clear()
            for question in self._questions.values():
                question.number = math.inf
        stirred = self._answer(reply.bulletins, now) or bool(examiner.knowledge.news)
        if reply.cursor != self._cursor or reply.estranged:
            self._unripe = True
        if self._unripe and not reply.unread:
            self._ripen(now + _DIGESTION * stirred, reply.cursor)
            self._unripe = False
        self._cursor, self._latest, self._failing = reply.cursor, reply, False
        self.behind = not (self._caught_up and reply.complete) or bool(reply.unread)
        if not self.behind and now >= self._ready_at:
            self._clear(min(reply.answered, default=reply.cursor), now)

    def _ripen(self, when: float, cursor: int) -> None:
        """Ripe entries are merged, so that a replica that cannot answer holds only a few."""
        ripening = self._ripening
        while len(ripening) > 1 and ripening[1][0] <= when - _DIGESTION:
            ripening.popleft()
        ripening.append((when, cursor))

    def _answer(self, bulletins: list[Bulletin], now: float) -> bool:
        """Return whether any trace has to be judged for it."""
        window, footprints, stirred = self._window, self._examiner.footprints, set()
        for bulletin in bulletins:
            stirred.update(found := [*filter(self._knows, bulletin.asked)])
            self._split.update(found)
            stirred.update(found := [*filter(self._knows, bulletin.seen)])
            self._seen.update(found)
            for key in bulletin.sought:
                if key in window.traces or key in footprints:
                    self._hint(self._bulletin.seen, key)
        for key in stirred:
            if trace := window.traces.get(key):
                window.preview(trace, now)
        window.wake(stirred, now)
        return bool(stirred)

    def _clear(self, answered: int, now: float) -> None:
        ripe = (key for key, question in self._questions.items() if question.number <= answered)
        keys = list(islice(ripe, _STEP))
        for key in keys:
            self._cleared[key] = self._questions.pop(key).asked_at
        self._window.wake(keys, now)
        self.behind = len(keys) == _STEP

    def metrics(self, now: float) -> dict[str, float]:
        oldest = next((question.asked_at for question in self._questions.values()), now)
        return {
            "fleet_up": self._cursor is not None and not self._failing,
            "fleet_replicas": len(self._latest.answered) + 1,
            "fleet_backlog": self.mirror.backlog,
            "fleet_waiting_traces": len(self._questions),
            "fleet_oldest_wait_seconds": now - oldest,
        } | {f"fleet_{name}_total": count for name, count in self._counts.items()}


def _always(start: int, end: int) -> bool:
    return True
