// Reads the admin listener that served the page, under whatever path prefix it has.

import { query } from "./dom.js";

const TIMEOUT_MS = 15_000;

// Without any credentials of the page's own URL, which `fetch` would refuse.
export const BASE = new URL(".", location.origin + location.pathname).href;

/** `status` is 0 where there was no usable answer. */
export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function get(path, values) {
  let response;
  try {
    const options = { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) };
    response = await fetch(BASE + path + query(values), options);
  } catch {
    throw new ApiError(0, `No answer from ${BASE}`);
  }
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  // The hop explains each of its refusals, so anything else comes from a proxy.
  const status = body?.detail || response.status === 401 ? response.status : 0;
  throw new ApiError(status, body?.detail ?? `${BASE} answered ${response.status}`);
}

export const getFinding = (id) => get(`api/findings/${encodeURIComponent(id)}`);
