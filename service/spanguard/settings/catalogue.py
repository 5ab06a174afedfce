"""Every setting. Flags, variables, YAML keys and the settings reference all come from here."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from spanguard.checks.policy import Policy, Rule
from spanguard.settings.units import Address, Duration, Secret, Size

# By these a sender chooses a project in Phoenix, LangSmith, Honeycomb and MLflow, and an ingestion
# path in Langfuse.
ROUTING_HEADERS = (
    *("x-project-name", "langsmith-project", "x-honeycomb-dataset"),
    *("x-mlflow-experiment-id", "x-mlflow-workspace", "x-langfuse-ingestion-version"),
)


def _says(description: str, *, at_least: int | None = None) -> Meta:
    return Meta(description=description, ge=at_least)


class CheckSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What `check` shares with `serve`."""

    early_tolerance: Annotated[
        Duration, _says("How long before its run a span of the same process may start.")
    ] = Duration.parse("2ms")
    late_tolerance: Annotated[
        Duration, _says("How long after its run a span of the same process may end.")
    ] = Duration.parse("10ms")
    clock_skew: Annotated[Duration, _says("Both tolerances between processes.")] = Duration.parse(
        "250ms"
    )
    min_tool_time: Annotated[
        Duration, _says("The shortest pause in which a call counts as having had time to run.")
    ] = Duration.parse("10ms")
    loss_rule: Annotated[
        Literal["messages", "baseline"],
        _says("What decides that a call ran: messages where they exist, or the baseline alone."),
    ] = "messages"
    rules: Annotated[
        tuple[Rule, ...],
        _says(
            "Exempt tools and severities per service. YAML only; reloaded when the file changes."
        ),
    ] = ()

    def policy(self) -> Policy:
        return Policy(
            self.early_tolerance.nanoseconds,
            self.late_tolerance.nanoseconds,
            self.clock_skew.nanoseconds,
            self.min_tool_time.nanoseconds,
            self.loss_rule == "baseline",
            self.rules,
        )


class Settings(CheckSettings, frozen=True, kw_only=True, forbid_unknown_fields=True):
    grpc_listen: Annotated[Address, _says("OTLP/gRPC intake.")] = Address.parse("127.0.0.1:4317")
    http_listen: Annotated[Address, _says("OTLP/HTTP intake.")] = Address.parse("127.0.0.1:4318")
    admin_listen: Annotated[Address, _says("Metrics, health, the API and the page.")] = (
        Address.parse("127.0.0.1:9464")
    )
    mode: Annotated[
        Literal["forward", "observe"],
        _says("`observe` judges a mirrored copy: it spools, forwards and pushes back nothing."),
    ] = "forward"
    forward: Annotated[
        str,
        _says(
            "The downstream's URL. Default: `OTEL_EXPORTER_OTLP_ENDPOINT` or its per-signal "
            "forms; without those, JSON lines in the data folder."
        ),
    ] = ""
    forward_logs: Annotated[
        str, _says("A URL for logs alone. Default: `OTEL_EXPORTER_OTLP_LOGS_ENDPOINT`.")
    ] = ""
    forward_metrics: Annotated[
        str, _says("A URL for metrics alone. Default: `OTEL_EXPORTER_OTLP_METRICS_ENDPOINT`.")
    ] = ""
    forward_protocol: Annotated[
        Literal["grpc", "http/protobuf"] | None,
        _says(
            "Default: `OTEL_EXPORTER_OTLP_PROTOCOL`; else `grpc` for port 4317 and "
            "`http/protobuf` for any other."
        ),
    ] = None
    forward_compression: Annotated[
        Literal["gzip", "none"] | None,
        _says("Default: `OTEL_EXPORTER_OTLP_COMPRESSION`, else `none`."),
    ] = None
    forward_headers: Annotated[
        Secret, _says("`name=value,...` to send. Default: `OTEL_EXPORTER_OTLP_HEADERS`.")
    ] = Secret()
    forward_ca: Annotated[
        str, _says("PEM file to trust downstream. Default: `OTEL_EXPORTER_OTLP_CERTIFICATE`.")
    ] = ""
    forward_cert: Annotated[
        str, _says("PEM file for mutual TLS. Default: `OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE`.")
    ] = ""
    forward_key: Annotated[str, _says("Its key. Default: `OTEL_EXPORTER_OTLP_CLIENT_KEY`.")] = ""
    forward_signals: Annotated[
        Literal["all", "traces", "traces,logs", "traces,metrics"],
        _says("What the downstream takes. The rest is discarded, logs after serving as evidence."),
    ] = "all"
    forward_concurrency: Annotated[int, _says("Batches in flight per tenant.", at_least=1)] = 4
    data_dir: Annotated[
        str, _says("The spool and findings. Default: `spanguard` in the user's state folder.")
    ] = ""
    store: Annotated[
        Secret, _says("`postgresql://...` for a fleet. Default: SQLite in the data folder.")
    ] = Secret()
    settle: Annotated[Duration, _says("How long a whole trace waits after its last span.")] = (
        Duration.parse("2s")
    )
    grace: Annotated[Duration, _says("How long a missing span is waited for.")] = Duration.parse(
        "30s"
    )
    max_hold: Annotated[Duration, _says("The longest that any span waits.")] = Duration.parse("60s")
    remember: Annotated[
        Duration, _says("The longest that a silent GenAI trace's facts are kept.")
    ] = Duration.parse("1h")
    diverted_for: Annotated[
        Duration,
        _says(
            "For senders that go round the hop instead of retrying: how long after a restart they "
            "may still do so. Runs of that time are inconclusive."
        ),
    ] = Duration.parse("0")
    drain_timeout: Annotated[
        Duration, _says("How long a stop waits for deliveries. The rest stays in the spool.")
    ] = Duration.parse("10s")
    memory_limit: Annotated[Size, _says("Resident memory; at least 192MiB.")] = Size.parse("512MiB")
    disk_limit: Annotated[Size, _says("The data folder; at least 16MiB.")] = Size.parse("2GiB")
    max_request_size: Annotated[Size, _says("One request, before and after decompression.")] = (
        Size.parse("32MiB")
    )
    max_trace_size: Annotated[
        Size, _says("Spans held for one trace. Past it they leave early.")
    ] = Size.parse("16MiB")
    client_timeout: Annotated[Duration, _says("How long a sender may take over a request.")] = (
        Duration.parse("30s")
    )
    tenant_headers: Annotated[
        str, _says("The headers that name a tenant, comma-separated. They are passed downstream.")
    ] = "X-Scope-OrgID"
    pass_headers: Annotated[
        str,
        _says(
            "More of a sender's headers to pass downstream, such as `Authorization`, "
            f"comma-separated. Unless one is `none`, these pass too: {', '.join(ROUTING_HEADERS)}."
        ),
    ] = ""
    max_tenants: Annotated[
        int,
        _says(
            "Tenants with data in the hop at once; each set of passed headers is one.", at_least=1
        ),
    ] = 1000
    max_agents: Annotated[
        int, _says("Pairs of service and agent with metrics of their own.", at_least=1)
    ] = 500
    tls_cert: Annotated[str, _says("PEM file; turns on TLS for all three listeners.")] = ""
    tls_key: Annotated[str, _says("Its key.")] = ""
    tls_client_ca: Annotated[
        str, _says("PEM file; intake then requires a client certificate signed by it.")
    ] = ""
    intake_token: Annotated[Secret, _says("The bearer token that senders must present.")] = Secret()
    admin_token: Annotated[
        Secret,
        _says(
            "The token for the API and the page. Without one, they are closed unless the admin "
            "listener is on loopback."
        ),
    ] = Secret()
    retention: Annotated[Duration, _says("How long findings are stored.")] = Duration.parse("7d")
    max_findings: Annotated[int, _says("Stored findings. Past it the oldest go.", at_least=100)] = (
        1_000_000
    )
    trace_url: Annotated[
        str, _says("A link to your trace backend for the page, with `{trace_id}` in it.")
    ] = ""
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _says("What to log.")] = (
        "info"
    )

    def tenant_header_names(self) -> tuple[str, ...]:
        return tuple(self.tenant_headers.lower().replace(",", " ").split())

    def forwards(self, signal: str) -> bool:
        return self.forward_signals == "all" or signal in self.forward_signals
