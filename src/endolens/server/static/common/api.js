// Saves and frame loads each run one at a time, so a request that never ends would block the later ones.
const REQUEST_TIMEOUT_MS = 60_000;

// Returns the response if it succeeded. Otherwise throws an Error with a message to show, and the HTTP `status` if any.
// A `signal` in `options` replaces the timeout.
export async function sendRequest(path, options) {
  const response = await fetch(path, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS), ...options }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached. Is endolens still running?");
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({ detail: `The server failed (${response.status}).` }));
  throw Object.assign(new Error(detail), {
    status: response.status,
    retryAfterS: Number(response.headers.get("Retry-After")),
  });
}

// `json`, if given, is the request's body.
export async function requestJson(path, { json, ...options } = {}) {
  const content = json && { body: JSON.stringify(json), headers: { "Content-Type": "application/json" } };
  return (await sendRequest(path, { ...options, ...content })).json();
}
