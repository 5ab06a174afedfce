"""Every setting. Flags, variables, YAML keys and the settings reference all come from here.

A setting is annotated with its type, its description and any bound, in that order.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from spanguard.model.policy import Description, Policy
from spanguard.model.rules import Rule
from spanguard.settings.units import Address, Duration, Secret, Size

# By these a sender chooses a project in Phoenix, LangSmith, Honeycomb and MLflow, and an ingestion
# path in Langfuse.
ROUTING_HEADERS = (
    *("x-project-name", "langsmith-project", "x-honeycomb-dataset"),
    *("x-mlflow-experiment-id", "x-mlflow-workspace", "x-langfuse-ingestion-version"),
)


class CheckSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What `check` shares with `serve`."""

    early_tolerance: Annotated[
        Duration, "How long before its run a span of the same process may start."
    ] = Duration.parse("2ms")
    late_tolerance: Annotated[
        Duration, "How long after its run a span of the same process may end."
    ] = Duration.parse("10ms")
    clock_skew: Annotated[Duration, "Both tolerances between processes."] = Duration.parse("250ms")
    min_tool_time: Annotated[
        Duration, "The shortest pause in which a call counts as having had time to run."
    ] = Duration.parse("10ms")
    loss_rule: Annotated[
        Literal["messages", "baseline"],
        "What decides that a call ran: messages where they exist, or the baseline alone.",
    ] = "messages"
    rules: Annotated[
        tuple[Rule, ...],
        "Mutes, exempt tools and severities. YAML only; reloaded when the file changes.",
    ] = ()
    dialects: Annotated[
        tuple[Description, ...], "Which attributes of in-house spans mean what. YAML only."
    ] = ()

    owner_attributes: Annotated[
        str,
        "Resource attributes, such as `team`, that become labels of metrics and findings; "
        "comma-separated.",
    ] = ""

    def policy(self) -> Policy:
        return Policy(
            self.early_tolerance.nanoseconds,
            self.late_tolerance.nanoseconds,
            self.clock_skew.nanoseconds,
            self.min_tool_time.nanoseconds,
            self.loss_rule == "baseline",
            self.rules,
            self.dialects,
            tuple(self.owner_attributes.replace(",", " ").split()),
        )


class Settings(CheckSettings, frozen=True, kw_only=True, forbid_unknown_fields=True):
    grpc_listen: Annotated[Address, "OTLP/gRPC intake."] = Address.parse("127.0.0.1:4317")
    http_listen: Annotated[Address, "OTLP/HTTP intake."] = Address.parse("127.0.0.1:4318")
    admin_listen: Annotated[Address, "Metrics, health, the API and the page."] = Address.parse(
        "127.0.0.1:9464"
    )
    mode: Annotated[
        Literal["forward", "observe"],
        "`observe` judges a mirrored copy: it spools, forwards and pushes back nothing.",
    ] = "forward"
    forward: Annotated[
        str,
        "The downstream's URL. Default: `OTEL_EXPORTER_OTLP_ENDPOINT` or its per-signal "
        "forms; without those, JSON lines in the data folder.",
    ] = ""
    forward_logs: Annotated[
        str, "A URL for logs alone. Default: `OTEL_EXPORTER_OTLP_LOGS_ENDPOINT`."
    ] = ""
    forward_metrics: Annotated[
        str, "A URL for metrics alone. Default: `OTEL_EXPORTER_OTLP_METRICS_ENDPOINT`."
    ] = ""
    forward_protocol: Annotated[
        Literal["grpc", "http/protobuf"] | None,
        "Default: `OTEL_EXPORTER_OTLP_PROTOCOL`; else `grpc` for port 4317 and "
        "`http/protobuf` for any other.",
    ] = None
    forward_compression: Annotated[
        Literal["gzip", "none"] | None, "Default: `OTEL_EXPORTER_OTLP_COMPRESSION`, else `none`."
    ] = None
    forward_headers: Annotated[
        Secret, "`name=value,...` to send. Default: `OTEL_EXPORTER_OTLP_HEADERS`."
    ] = Secret()
    forward_ca: Annotated[
        str, "PEM file to trust downstream. Default: `OTEL_EXPORTER_OTLP_CERTIFICATE`."
    ] = ""
    forward_cert: Annotated[
        str, "PEM file for mutual TLS. Default: `OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE`."
    ] = ""
    forward_key: Annotated[str, "Its key. Default: `OTEL_EXPORTER_OTLP_CLIENT_KEY`."] = ""
    forward_signals: Annotated[
        Literal["all", "traces", "traces,logs", "traces,metrics"],
        "What the downstream takes. The rest is discarded, logs after serving as evidence.",
    ] = "all"
    forward_concurrency: Annotated[int, "Batches in flight per tenant.", Meta(ge=1)] = 4
    data_dir: Annotated[
        str, "The spool and findings. Default: `spanguard` in the user's state folder."
    ] = ""
    store: Annotated[
        Secret, "`postgresql://...` for a fleet. Default: SQLite in the data folder."
    ] = Secret()
    settle: Annotated[Duration, "How long a whole trace waits after its last span."] = (
        Duration.parse("2s")
    )
    grace: Annotated[Duration, "How long a missing span is waited for."] = Duration.parse("30s")
    max_hold: Annotated[Duration, "The longest that any span waits."] = Duration.parse("60s")
    remember: Annotated[Duration, "The longest that a silent GenAI trace's state is kept."] = (
        Duration.parse("1h")
    )
    diverted_for: Annotated[
        Duration,
        "For senders that go round the hop instead of retrying: how long after a restart they "
        "may still do so. Runs of that time are inconclusive.",
    ] = Duration.parse("0")
    drain_timeout: Annotated[
        Duration, "How long a stop waits for deliveries. The rest stays in the spool."
    ] = Duration.parse("10s")
    memory_limit: Annotated[Size, "Resident memory; at least 192MiB."] = Size.parse("512MiB")
    disk_limit: Annotated[Size, "The data folder; at least 16MiB."] = Size.parse("2GiB")
    max_request_size: Annotated[Size, "One request, before and after decompression."] = Size.parse(
        "32MiB"
    )
    max_trace_size: Annotated[Size, "Spans held for one trace. Past it they leave early."] = (
        Size.parse("16MiB")
    )
    client_timeout: Annotated[Duration, "How long a sender may take over a request."] = (
        Duration.parse("30s")
    )
    tenant_headers: Annotated[
        str, "The headers that name a tenant, comma-separated. They are passed downstream."
    ] = "X-Scope-OrgID"
    pass_headers: Annotated[
        str,
        "More of a sender's headers to pass downstream, such as `Authorization`, "
        f"comma-separated. Unless one is `none`, these pass too: {', '.join(ROUTING_HEADERS)}.",
    ] = ""
    max_tenants: Annotated[
        int, "Tenants with data in the hop at once; each set of passed headers is one.", Meta(ge=1)
    ] = 1000
    max_agents: Annotated[
        int,
        "Agents with figures of their own. Each environment, namespace and tenant counts.",
        Meta(ge=1),
    ] = 2500
    tls_cert: Annotated[str, "PEM file; turns on TLS for all three listeners."] = ""
    tls_key: Annotated[str, "Its key."] = ""
    tls_client_ca: Annotated[
        str, "PEM file; intake then requires a client certificate signed by it."
    ] = ""
    intake_token: Annotated[Secret, "The bearer token that senders must present."] = Secret()
    admin_token: Annotated[
        Secret,
        "The token for the API and the page. Without one, they are closed unless the admin "
        "listener is on loopback.",
    ] = Secret()
    retention: Annotated[Duration, "How long findings are stored."] = Duration.parse("7d")
    max_findings: Annotated[int, "Stored findings. Past it the oldest go.", Meta(ge=100)] = (
        1_000_000
    )
    trace_url: Annotated[
        str, "A link to your trace backend for the page, with `{trace_id}` in it."
    ] = ""
    log_level: Annotated[Literal["debug", "info", "warning", "error"], "What to log."] = "info"

    def tenant_header_names(self) -> tuple[str, ...]:
        return tuple(self.tenant_headers.lower().replace(",", " ").split())

    def forwards(self, signal: str) -> bool:
        return self.forward_signals == "all" or signal in self.forward_signals
