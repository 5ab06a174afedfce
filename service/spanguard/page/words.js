// What the API's names mean to a reader. An unknown name is shown as it is.

const KINDS = {
  tool_span_lost: "Tool span lost",
  model_span_lost: "Model span lost",
  tool_span_unconfirmed: "Tool span unconfirmed",
  tool_span_detached: "Tool span in another trace",
  tool_span_orphaned: "Tool span without its run",
  child_before_parent: "Span starts before its run",
  agent_truncated: "Run ended before its child",
  parent_missing: "Parent span missing",
  agent_childless: "Agent span is empty",
  wrong_duration: "Span has the wrong duration",
  wrong_parent: "Span has the wrong parent",
  span_detached: "Span in a trace of its own",
  duplicate_span: "Call recorded twice",
  usage_mismatch: "Token counts disagree",
  unexplained_latency: "Unexplained latency",
  tool_span_unlabelled: "Tool span unlabelled",
};

const CAUSES = {
  dropped: "Dropped on its way",
  queue_overflow: "Export queue overflowed",
  filtered: "Filtered out",
  not_instrumented: "Not instrumented",
  regression: "Regression",
  context_lost: "Trace context lost",
  process_exited: "Process exited",
  split_routing: "Traces split between hops",
  unknown: "Not known",
};

const EVIDENCE = {
  gap_ms: "Pause",
  unaccounted_ms: "Time in no child span",
  overrun_ms: "Overrun",
  early_ms: "Early by",
  duration_ms: "The run took",
  baseline_ms: "Baseline without tools",
  other_span_id: "Span in the other trace",
  missing_span_id: "Missing span",
  model_span_id: "Model span beside it",
  duplicate_of: "Duplicate of span",
  scopes: "Recorded by",
  input_tokens: "Model spans' input tokens",
  output_tokens: "Model spans' output tokens",
};

const RESOLUTIONS = {
  late_span: "a late span arrived",
  reclassified: "a late span made it another kind of finding",
  backfill: "its span was backfilled",
  rule: "a changed rule covers it",
};

const REASONS = {
  content_off: "Message content is off",
  content_cut: "Message content is cut",
  attributes_dropped: "Attributes were dropped",
  accepted: "Accepted",
  sampling: "Sampling differs within traces",
  no_output: "A model span has no answer",
  call_unconfirmed: "A call is unconfirmed",
  maybe_resumed: "The run may resume another",
  room_for_a_turn: "A model span may be missing",
  run_span_missing: "The run's span is missing",
  no_model_spans: "There are no model spans",
  empty_run: "The run is empty",
  calls_in_text: "Calls are written as text",
  warning: "A warning leaves it open",
  hop_trouble: "The hop may have missed spans",
  split: "Traces reach several replicas",
  check_failed: "A check failed",
};

export const spelled = (name) => name.replaceAll("_", " ").replace(/^./, (c) => c.toUpperCase());

const from = (words) => (name) => (Object.hasOwn(words, name) ? words[name] : spelled(name));

export const kindTitle = from(KINDS);
export const causeTitle = from(CAUSES);
export const evidenceTitle = from(EVIDENCE);
export const resolutionText = from(RESOLUTIONS);
export const reasonTitle = from(REASONS);

export const SEVERITIES = ["error", "warning", "info"];
export const PERIODS = { "1h": "hour", "6h": "6 hours", "24h": "24 hours", "7d": "7 days" };
