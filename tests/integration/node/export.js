// node export.js PROTOCOL URL COMPRESSION NAME: exports three spans, and prints their ids as JSON.
const { context, trace } = require("@opentelemetry/api");
const { BasicTracerProvider, BatchSpanProcessor } = require("@opentelemetry/sdk-trace-base");

const [protocol, url, compression, name] = process.argv.slice(2);
const flavour = { grpc: "grpc", "http/protobuf": "proto", "http/json": "http" }[protocol];
const { OTLPTraceExporter } = require(`@opentelemetry/exporter-trace-otlp-${flavour}`);

const exporter = new OTLPTraceExporter({ url, compression });
const provider = new BasicTracerProvider({ spanProcessors: [new BatchSpanProcessor(exporter)] });
const tracer = provider.getTracer("test");
const attributes = { text: "né 😀", whole: 2 ** 53 - 1, part: 0.5, yes: true, list: ["a", "b"] };
const root = tracer.startSpan(name, { attributes });
const inside = trace.setSpan(context.active(), root);
const linked = tracer.startSpan(name, { attributes, links: [{ context: root.spanContext() }] }, inside);
// Text that was cut in the middle of an emoji.
const cut = tracer.startSpan(name, { attributes }, inside).addEvent("😀".slice(0, 1));
const spans = [linked, cut, root];
spans.forEach((span) => span.end());

provider
  .forceFlush()
  .then(() => provider.shutdown())
  .then(() => console.log(JSON.stringify(spans.map((span) => span.spanContext().spanId))));
