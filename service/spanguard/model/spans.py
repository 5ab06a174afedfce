"""What the checks know about a span: names, ids and times, never message content."""

from typing import Any, Final

from msgspec import Struct

# Longer names and ids are cut, so that a summary has a bounded size.
MAX_NAME: Final = 200

# Roles. A STEP is a GenAI span that only groups others: a workflow, chain, task or cycle.
OTHER: Final = 0
STEP: Final = 1
AGENT: Final = 2
MODEL: Final = 3
TOOL: Final = 4
ROLE_NAMES: Final = ("other", "step", "agent", "model", "tool")

# Traits, as bits.
FAILED: Final = 1
REMOTE_PARENT: Final = 2
DROPPED: Final = 4  # The SDK dropped attributes or events.
ASKED: Final = 8  # The finish reason asks for tools.
FINISHED: Final = 16  # The finish reason does not.
PAUSED: Final = 32  # The span ended awaiting approval or other input.
ENCLOSES_TOOLS: Final = 64  # A model span that stays open while its tools run.
UNLABELLED: Final = 128
SELF_TRUNCATED: Final = 256  # The application marked the run truncated.
BACKFILLED: Final = 512
REMOTE_AGENT: Final = 1024  # The client side of an agent that runs elsewhere.
ROLE_DECIDED: Final = 2048  # A dialect has decided the role, even if that is OTHER.
LIFETIME_USAGE: Final = 4096  # Its emitter counts an agent's tokens over all of its runs.
ARCHIVED_BELOW: Final = 8192  # What was below it has been judged and archived.
REPEATED: Final = 16384  # One request held this span several times.
CALLS_IN_TEXT: Final = 32768  # Its prompt or answer spells calls as text or code.
UNRECOGNISED: Final = 65536  # It looks like an LLM's span, and no dialect reads it.
NESTS_TURNS: Final = 131072  # A model span below this one is the next turn, not the same call.
PROMPT_ONLY: Final = 262144  # It records its prompt and no answer.
CACHES_CALLS: Final = 524288  # Its framework answers a repeated call from a cache, with no span.
RESULT: Final = 1 << 20  # It only records that the result of `call_id` came back.
WRAPS_MODEL: Final = 1 << 21  # It stands for a turn, and the model call has its own span inside.
ABSENT: Final = 1 << 22  # It stands in for a span that a manifest lists and that never came.
EXPORTED: Final = 1 << 23  # It was read from a format that keeps less than OTLP does.
MAYBE_REMOTE: Final = 1 << 24  # That format does not say whether its parent is remote.
REQUEST: Final = 1 << 25  # Its kind is client, server, producer or consumer.

# How a call was answered, from most to least like a tool having run.
ORDINARY: Final = 0
WITHHELD: Final = 1  # There is a result, but its content was not recorded.
ERRORED: Final = 2
COMPLAINED: Final = 3  # Its words may be a refusal, or may be the tool's own.
REFUSED: Final = 4  # It is what a known framework answers in place of running a call.


class Origin(Struct, frozen=True, array_like=True, gc=False):
    """Who emitted a span. `process` is a digest of the whole resource."""

    process: bytes
    service: str
    namespace: str = ""
    environment: str = ""
    version: str = ""
    instance: str = ""
    scope: str = ""
    scope_version: str = ""
    # See `owners.owner_text`.
    owner: str = ""


class Call(Struct, array_like=True, gc=False):
    """A tool call that a message asks for."""

    id: str
    name: str
    # Why no span is expected: "provider", "approval" or "unknown_tool". Empty if one is.
    excuse: str = ""
    # Whether it is known to name an offered tool, with arguments that fit.
    valid: bool = False
    # Whether it was offered as a function, so that the application runs it whatever its name.
    offered: bool = False


class Result(Struct, array_like=True, gc=False):
    """An answer to a call. It is `recent` if the model has not spoken since."""

    id: str
    name: str
    outcome: int
    recent: bool = True
    # Whether an earlier call got the very same answer.
    repeated: bool = False


class Messages(Struct, array_like=True, gc=False):
    """The calls and results on one side of a span. If `cut`, there may have been more."""

    calls: list[Call] = []
    results: list[Result] = []
    # Calls that come in approved and not yet answered.
    approved: list[Call] = []
    cut: bool = False
    # Whether the model has spoken in them before.
    history: bool = False
    # Whether they are known to end with results.
    answering: bool = False
    # Whether they are known to end with the user's own words.
    prompted: bool = False


class SpanSummary(Struct, array_like=True, gc=False):
    """One span."""

    id: bytes
    parent: bytes
    start: int
    end: int
    name: str
    origin: Origin
    # Reads the messages that few verdicts need. It holds the span's bytes, so it is never stored.
    reader: Any = None
    role: int = OTHER
    traits: int = 0
    # The tool's name on a tool span; the agent's name on any other.
    label: str = ""
    call_id: str = ""
    tokens_in: int = -1
    tokens_out: int = -1
    output: Messages | None = None
    input: Messages | None = None
    # Whether `reader` was let go unused, so that `input` is unknown rather than absent.
    unread: bool = False
    threshold: str = ""
    # Other traces that this span links to.
    links: tuple[bytes, ...] = ()
    # Calls that the span records as events instead of child spans.
    event_calls: tuple[Call, ...] = ()
    conversation: str = ""
    response_id: str = ""
    manifest: str = ""

    @property
    def is_genai(self) -> bool:
        return self.role != OTHER or bool(self.manifest)

    @property
    def callee(self) -> str:
        """The name that a call to this tool or agent may go by."""
        return self.label or (self.name.partition(".")[0] if self.role == AGENT else "")

    def read(self) -> None:
        """Fill in `input`, and an agent's `output`, while the span's bytes are still at hand."""
        reader = self.reader
        if reader is not None:
            self.reader = None
            reader(self)


class LogEvidence(Struct, array_like=True, gc=False):
    """What one log record says about a span."""

    span_id: bytes
    traits: int = 0
    output: Messages | None = None
    input: Messages | None = None
    time: int = 0


def merged(first: Messages | None, second: Messages | None) -> Messages | None:
    """Join messages that were recorded in pieces."""
    if first is None or second is None:
        return first or second
    return Messages(
        first.calls + second.calls,
        first.results + second.results,
        first.approved + second.approved,
        first.cut or second.cut,
        first.history or second.history,
        second.answering,
        second.prompted,
    )
