"""Judges the window's GenAI traces, and remembers them between judgements."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Final, Protocol

from spanguard.checks.case import Blind
from spanguard.checks.catalogue import ORPHANED
from spanguard.checks.judge import judge
from spanguard.checks.knowledge import Knowledge
from spanguard.checks.policy import Policy
from spanguard.checks.report import Finding, Report, Verdict
from spanguard.facts.model import AGENT, BACKFILLED, OTHER
from spanguard.window.decisions import Decisions, decide
from spanguard.window.dossier import Dossier
from spanguard.window.footprints import Footprints
from spanguard.window.held import tenant_name_of, trace_id_of
from spanguard.window.shelf import KEY_WEIGHT, Pages, Shelf
from spanguard.window.ties import Tie, Ties
from spanguard.window.trouble import Trouble

MAX_FACTS: Final = 20_000
_EVERYTHING: Final = 2**64 - 1
_log = logging.getLogger(__name__)

Listener = Callable[[Decisions, Dossier], None]


class Peers(Protocol):
    """The other replicas of a fleet."""

    def apart(self, key: bytes, dossier: Dossier, now: float, *, final: bool) -> str:
        """Return why one of them may have spans of a trace, if one may."""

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
        """Decide as a single hop does, once they have had their say."""

    def metrics(self, now: float) -> dict[str, float]: ...


class Examiner:
    def __init__(
        self,
        policy: Policy,
        grace: float,
        remember: float,
        pages: Pages,
        footprints: Footprints,
        trouble: Trouble,
        listener: Listener,
    ) -> None:
        self.policy = policy
        self.trouble = trouble
        self.footprints = footprints
        self.knowledge = Knowledge()
        self.ties = Ties(self.knowledge, trouble)
        self.shelf = Shelf(pages, self.ties)
        self.failures = self.failures_counted = 0
        self.started_at = 0.0
        self.peers: Peers | None = None
        self._grace = grace
        self._remember = remember
        self._listener = listener

    def recall(self, key: bytes, now: float) -> Dossier:
        """Return a trace's dossier, which is a new one if it is not remembered."""
        if key not in self.shelf.index:
            return Dossier(now, now, self.trouble.forgotten_until, key in self.footprints)
        return self.shelf.get(key) or Dossier(now, now, _EVERYTHING, seen_before=True)

    def examine(self, key: bytes, dossier: Dossier, now: float) -> tuple[Report, Decisions]:
        tenant = tenant_name_of(key)
        final = now >= dossier.last + self._remember
        # A refused request may have held any span that was due about then.
        if self.trouble.refused_since(dossier.examined - self._grace, tenant):
            dossier.gap_until = max(dossier.gap_until, dossier.latest_end())
        blind = partial(self._is_blind, dossier)
        peers = self.peers
        apart = "" if peers is None else peers.apart(key, dossier, now, final=final)
        try:
            report = judge(
                trace_id_of(key),
                tenant,
                dossier.facts,
                dossier.notes.values(),
                self.policy,
                self.knowledge,
                final=final,
                blind=blind,
                apart=apart,
            )
        except Exception as error:
            return self._give_up(key, dossier, error)
        # A sender may take a while to notice that the hop is back, so waits begin again.
        if dossier.doubts:
            dossier.doubts = {k: max(since, self.started_at) for k, since in dossier.doubts.items()}
        explain = partial(self._explain, dossier)
        grace = 0 if final else self._grace
        if peers is None:
            decisions = decide(dossier, report, now, grace, blind, explain)
        else:
            decisions = peers.decide(key, dossier, report, now, grace, blind, explain, apart)
        dossier.examined = now
        self.knowledge.note_services(tenant, report.instrumented)
        for verdict in decisions.verdicts:
            if verdict.toolless and not verdict.reason:
                self.knowledge.learn(tenant, verdict)
        due = decisions.next_due
        if report.unfinished:
            due = min(due, dossier.last + self._remember)
        elif not report.whole:
            self.footprints.mark([key])
        tied = report.posts or report.watches or due != math.inf
        self.ties.set(key, Tie(report.posts, list(set(report.watches)), due, now) if tied else None)
        self._listener(decisions, dossier)
        if len(dossier.facts) > MAX_FACTS:
            dossier.drop_older_half()
        return report, decisions

    def _is_blind(self, dossier: Dossier, start: int, end: int) -> bool:
        if start <= dossier.gap_until or (
            self.trouble.periods and self.trouble.touches(start, end)
        ):
            return True
        # A run that began long before all that is known of its trace may have been forgotten.
        silence = (self._remember + (0 if dossier.seen_before else self.footprints.lasts)) * 1e9
        return end - start > silence and dossier.earliest_end() - start > silence

    def _explain(self, dossier: Dossier, finding: Finding) -> str:
        policy = self.policy
        if policy.severity(finding.service, finding.kind, "") == "off" or policy.exempts(
            finding.service, finding.tool or ""
        ):
            return "rule"
        if finding.kind == ORPHANED.name and finding.run_span_id is None:
            return "reclassified"
        supplied = (f for f in dossier.facts.values() if f.traits & BACKFILLED)
        return "backfill" if any(f.call_id == finding.call_id for f in supplied) else "late_span"

    def _give_up(self, key: bytes, dossier: Dossier, error: Exception) -> tuple[Report, Decisions]:
        self.count_failure(key, error)
        genai = [fact for fact in dossier.facts.values() if fact.role != OTHER]
        runs = [fact for fact in genai if fact.role == AGENT] or genai[:1]
        verdicts = [
            Verdict(fact, fact.origin.service, fact.label, "check_failed")
            for fact in runs
            if fact.id not in dossier.counted
        ]
        dossier.counted.update(fact.id for fact in runs)
        decisions = Decisions(verdicts)
        self._listener(decisions, dossier)
        if len(dossier.facts) > MAX_FACTS:
            dossier.drop_older_half()
        return Report(), decisions

    def count_failure(self, key: bytes, error: Exception) -> None:
        """Log where a check failed. The exception's text is left out: it may quote a prompt."""
        self.failures += 1
        if self.failures & (self.failures - 1) == 0:
            frame = error.__traceback__
            while frame and frame.tb_next:
                frame = frame.tb_next
            where = f"{frame.tb_frame.f_code.co_filename}:{frame.tb_lineno}" if frame else ""
            _log.error(
                "a check failed on trace %s, which leaves unmarked: %s at %s (%d so far)",
                *(trace_id_of(key).hex(), type(error).__name__, where, self.failures),
            )

    def shelve(self, key: bytes, dossier: Dossier, *, whole: bool) -> None:
        """Remember a dossier. Unless the trace is whole, its messages may yet be needed."""
        latest = 0
        for fact in dossier.facts.values():
            if fact.end > latest:
                latest = fact.end
            if fact.reader is None:
                continue
            if whole:
                fact.reader, fact.unread = None, True
                continue
            try:
                fact.read()
            except Exception as error:
                fact.unread = True
                self.count_failure(key, error)
        self.shelf.put(key, dossier, latest)

    def trim(self, now: float, wall_time: float, memory: int, disk: int) -> None:
        """Forget what is too old, and then the oldest of what does not fit."""
        shelf, before = self.shelf, now - self._remember
        self.footprints.age(now)
        self.trouble.expire(now - max(self._remember, self._grace * 2))
        # Last judgements come first, since they need what is about to be forgotten.
        before = min(before, self.ties.next_due - self._remember) - 1
        self.ties.trim(before, memory // 2, now)
        while (oldest := shelf.oldest) is not None:
            fits = len(shelf.index) * KEY_WEIGHT + self.ties.size <= memory
            if oldest < before:
                shelf.forget_oldest()
            elif fits and shelf.disk_size <= disk:
                break
            else:
                self._forgot_early(*shelf.forget_oldest(), now, wall_time)
        if shelf.unsaved_size > memory:
            self._forgot_early(*shelf.forget_unsaved(), now, wall_time)

    def _forgot_early(self, keys: list[bytes], latest: int, now: float, wall_time: float) -> None:
        self.footprints.mark(keys)
        # One sender's wrong clock must not blind the hop to runs that are yet to start.
        latest = min(latest, int(wall_time * 1e9))
        self.trouble.forgotten_until = max(self.trouble.forgotten_until, latest)
        self.trouble.forgotten_at = now

    def horizon(self, now: float) -> float:
        """How far back traces are remembered."""
        oldest = self.shelf.oldest
        if self.trouble.forgotten_until < 0:
            return self._remember
        return min(self._remember, now - (now if oldest is None else oldest))
