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

const RULES = {
  result_returned: "The model asked for the call, it had time to run, and its result is in a later prompt. No span carries it.",
  run_went_on: "The model asked for the call, it had time to run, and the conversation continued. No span carries it.",
  slower_than_baseline: "The agent declared the call, and the run took longer than its runs without tools. No span carries it.",
  within_baseline: "Only the agent span records messages, and the run was no slower than its runs without tools.",
  no_baseline: "Only the agent span records messages, and too few runs without tools have been seen to compare with.",
  no_time_to_run: "The pause after the call was too short for a tool to run, as with a cache hit.",
  repeated_call: "An earlier answer came again much sooner, as with a cache hit.",
  error_result: "The result is an error, which the framework may have raised without running the tool.",
  unknown_tool: "The model was not offered this tool.",
  run_ended: "The run ended before any prompt showed a result.",
  not_answered: "No later prompt answers the call.",
  resumed: "An earlier run asked for the call, so the caller may have supplied its result.",
  uncovered_turn: "Messages are off or cut, but a finish reason or a further model call says that the turn asked for tools.",
  bare_model_spans: "This service has shown no agent or tool span, so it may not trace tools at all.",
  remote_agent: "The agent runs elsewhere, and its tool spans may be there.",
  sampling: "Parts of the trace were sampled differently, so the span may be rightly absent.",
  attributes_dropped: "A span that lost its attributes may be the one.",
  hop_trouble: "The hop was down, refusing or at a limit, so it may itself have missed the span.",
  split: "Another replica has part of the trace, so the span or its link may be there.",
  joined_by_call_id: "A tool span in another trace carries this call's id, and no link joins the traces.",
  joined_by_time: "A span of this tool ran in the same process during the call, in another trace, with no link.",
  sibling_of_agent: "The tool span shares its parent with an agent span that was still open.",
  coincides_with_turn: "The tool span has no parent, and ran while a turn of its process waited for a tool.",
  root_with_call_id: "The tool span has no parent, yet carries a call id that a model issued.",
};

const EVIDENCE = {
  gap_ms: "Pause for the call",
  unaccounted_ms: "Time in no child span",
  overrun_ms: "Overrun",
  early_ms: "Early by",
  duration_ms: "The run took",
  baseline_ms: "Baseline without tools",
  other_span_id: "Span in the other trace",
  missing_span_id: "Missing parent",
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
  sampling: "Sampling differs within traces",
  no_output: "A model span has no answer",
  call_unconfirmed: "A call is unconfirmed",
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
export const ruleText = from(RULES);
export const evidenceTitle = from(EVIDENCE);
export const resolutionText = from(RESOLUTIONS);
export const reasonTitle = from(REASONS);

export const SEVERITIES = ["error", "warning", "info"];
export const PERIODS = { "1h": "hour", "6h": "6 hours", "24h": "24 hours", "7d": "7 days" };
