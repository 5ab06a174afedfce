"""What a strict run raises."""

from collections.abc import Iterable


class AgentSpanInvariantError(RuntimeError):
    """An agent span would open after one of its tools, or close before one."""


class ToolSpanLossError(RuntimeError):
    """Calls that a run declared have no span. `call_ids` has the name of one without an id."""

    def __init__(self, message: str, call_ids: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.call_ids = list(call_ids)
