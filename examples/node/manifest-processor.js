// Writes spanguard's manifest with Node's SDK 2, for spans in OpenTelemetry's GenAI conventions.
//
//   new NodeTracerProvider({ spanProcessors: [new ManifestProcessor(), yourBatchProcessor] });

const KEY = "spanguard.manifest";
const MAX_ENTRIES = 1000;
const MAX_OPEN = 65536;
const LETTERS = { chat: "m", generate_content: "m", text_completion: "m", execute_tool: "t" };
const ABOVE = { invoke_agent: "a", "": "p" };

const operationOf = (span) => span.attributes["gen_ai.operation.name"];
const nanoseconds = ([seconds, nanos], [since, sinceNanos]) =>
  BigInt(seconds - since) * 1000000000n + BigInt(Math.round(nanos - sinceNanos));
const field = (text) => encodeURIComponent(String(text ?? "").slice(0, 200).toWellFormed());

class ManifestProcessor {
  #open = new Map();
  // By span context, for a child that starts after its parent has ended.
  #ended = new WeakMap();
  #maxLength;

  /** Pass the provider's `attributeValueLengthLimit`, if it has one. */
  constructor({ attributeValueLengthLimit = Infinity } = {}) {
    this.#maxLength = attributeValueLengthLimit;
  }

  onStart(span) {
    // Spans that are never ended would otherwise leak.
    if (this.#open.size >= MAX_OPEN) this.#open.clear();
    const parent = span.parentSpanContext;
    const isLocal = parent && !parent.isRemote;
    const above = isLocal ? (this.#open.get(parent.spanId) ?? this.#ended.get(parent)) : undefined;
    this.#open.set(span.spanContext().spanId, { span, above, rows: [], holdsListed: false });
  }

  onEnd(span) {
    const { spanId, traceFlags } = span.spanContext();
    const node = this.#open.get(spanId);
    this.#open.delete(spanId);
    this.#ended.set(span.spanContext(), node);
    const operation = operationOf(span);
    const letter = LETTERS[operation] ?? (node?.holdsListed && ABOVE[operation ?? ""]);
    if (!node?.above || !(letter || node.holdsListed)) return;
    node.above.holdsListed = true;
    let holder = node.above;
    while (holder.above && (holder.span.ended || operationOf(holder.span) !== "invoke_agent")) {
      holder = holder.above;
    }
    if (!letter || !(traceFlags & 1) || holder.span.ended || holder.rows.length > MAX_ENTRIES) return;
    const zero = holder.span.startTime;
    const names = ["gen_ai.tool.name", "gen_ai.tool.call.id"].map((key) =>
      letter === "t" ? field(span.attributes[key]) : "",
    );
    const parent = holder === node.above ? "" : span.parentSpanContext.spanId;
    const times = [span.startTime, span.endTime].map((time) => nanoseconds(time, zero));
    holder.rows.push(`${[letter, spanId, parent, ...times, ...names].join(",")};`);
    const ending = holder.rows.length > MAX_ENTRIES ? "+" : ".";
    const text = `1;${holder.rows.slice(0, MAX_ENTRIES).join("")}${ending}`;
    // This SDK drops a new attribute when a span is full, so none of the application's is evicted.
    const fits = text.length <= this.#maxLength;
    holder.span.setAttribute(KEY, fits ? text : text.match(RegExp(`.{1,${this.#maxLength}}`, "g")));
  }

  async forceFlush() {}

  async shutdown() {}
}

module.exports = { ManifestProcessor };
