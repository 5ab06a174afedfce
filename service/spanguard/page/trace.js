// What the hop knows of an id that was searched for.

import { ApiError, get } from "./api.js";
import { h, notice, prose } from "./dom.js";
import { owner } from "./format.js";
import { reasonTitle } from "./words.js";

const VERDICTS = { ok: ["ok", "This trace is whole."], violated: ["error", "This trace is broken."], inconclusive: ["info", "This trace could not be seen whole."] };
const STATUSES = {
  waiting: "The hop has spans of this trace, and is still waiting for the rest.",
  no_run: "The hop has this trace, and it holds no agent run.",
  not_remembered: "This trace is not remembered. It never came, had no GenAI span, is older than `--remember`, or went to another replica.",
  malformed: "This is malformed as a trace id, which has 32 hexadecimal digits, and no finding has it as a call id.",
};
const MAX_RUNS = 10;

/** An id that findings have, and no trace does, is a call's. */
export async function lookUp(id, tenant, hasFindings) {
  if (hasFindings && !/^[0-9a-f]{32}$/i.test(id)) return null;
  const malformed = (error) => (error instanceof ApiError && [404, 422].includes(error.status) ? { status: "malformed" } : Promise.reject(error));
  const known = await get(`api/traces/${encodeURIComponent(id)}`, { tenant }).catch(malformed);
  return hasFindings && known.status === "not_remembered" ? null : known;
}

export function traceNotice({ status, verdict, runs = [] }) {
  const [tone, text] = status === "judged" ? VERDICTS[verdict] : ["info", STATUSES[status]];
  const listed = runs.slice(0, MAX_RUNS).map((run) => ` ${owner(run)}: ${run.verdict}${run.verdict === "inconclusive" ? ` (${reasonTitle(run.reason).toLowerCase()})` : ""}.`);
  return notice(tone, h("strong", prose(text)), listed);
}
