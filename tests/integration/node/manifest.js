// node manifest.js PROCESSOR URL [LIMIT]: exports three runs without content. The second loses its
// tool span and the plain span above it. Prints the id of that tool span. In the third, the tool's
// parent is a model span that has ended.
const { context, trace } = require("@opentelemetry/api");
const { OTLPTraceExporter } = require("@opentelemetry/exporter-trace-otlp-proto");
const { BasicTracerProvider, BatchSpanProcessor } = require("@opentelemetry/sdk-trace-base");

const [processor, url, limit] = process.argv.slice(2);
const { ManifestProcessor } = require(processor);
const spanLimits = limit ? { attributeValueLengthLimit: Number(limit) } : {};
const dropped = [];
const batches = new BatchSpanProcessor(new OTLPTraceExporter({ url }));
const keep = batches.onEnd.bind(batches);
batches.onEnd = (span) => dropped.includes(span) || keep(span);
const provider = new BasicTracerProvider({
  spanLimits,
  spanProcessors: [new ManifestProcessor(spanLimits), batches],
});

function start(operation, parent, more = {}) {
  // Spans start on whole milliseconds, so they need a pause to keep their order.
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 3);
  const attributes = operation ? { "gen_ai.operation.name": operation, ...more } : {};
  const inside = parent && trace.setSpan(context.active(), parent);
  return provider.getTracer("test").startSpan(operation || "queue", { attributes }, inside);
}

for (const lossy of [false, true]) {
  const agent = start("invoke_agent", undefined, { "gen_ai.agent.name": "planner" });
  start("chat", agent, { "gen_ai.response.finish_reasons": ["tool_calls"] }).end();
  const plain = start("", agent);
  const tool = start("execute_tool", plain, { "gen_ai.tool.name": "né,1", "gen_ai.tool.call.id": "a;b" });
  if (lossy) dropped.push(tool, plain);
  tool.end();
  plain.end();
  start("chat", agent, { "gen_ai.response.finish_reasons": ["stop"] }).end();
  agent.end();
}
const agent = start("invoke_agent", undefined, { "gen_ai.agent.name": "planner" });
const asks = start("chat", agent, { "gen_ai.response.finish_reasons": ["tool_calls"] });
asks.end();
start("execute_tool", asks, { "gen_ai.tool.name": "search" }).end();
start("chat", agent, { "gen_ai.response.finish_reasons": ["stop"] }).end();
agent.end();
provider.shutdown().then(() => console.log(dropped[0].spanContext().spanId));
