"""The hop's checks inside an application, and a guard that keeps its runs whole."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spanguard.model.findings import Finding
    from spanguard.model.policy import Description, Policy
    from spanguard.model.rules import Rule
    from spanguard.sdk.errors import AgentSpanInvariantError, ToolSpanLossError
    from spanguard.sdk.manifest import ManifestProcessor
    from spanguard.sdk.processor import SpanguardProcessor
    from spanguard.sdk.recording import Recording
    from spanguard.sdk.run import AgentRun, agent_run

__all__ = [
    "AgentRun",
    "AgentSpanInvariantError",
    "Description",
    "Finding",
    "ManifestProcessor",
    "Policy",
    "Recording",
    "Rule",
    "SpanguardProcessor",
    "ToolSpanLossError",
    "agent_run",
]

# Every pytest session imports this package for its plugin, so each name loads on first use.
_MODULES = {
    "AgentRun": "sdk.run",
    "AgentSpanInvariantError": "sdk.errors",
    "Description": "model.policy",
    "Finding": "model.findings",
    "ManifestProcessor": "sdk.manifest",
    "Policy": "model.policy",
    "Recording": "sdk.recording",
    "Rule": "model.rules",
    "SpanguardProcessor": "sdk.processor",
    "ToolSpanLossError": "sdk.errors",
    "agent_run": "sdk.run",
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"spanguard.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
