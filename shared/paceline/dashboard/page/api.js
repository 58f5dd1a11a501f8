// The JSON API, and the token that opens it.

const TIMEOUT_MS = 30000;
const KEY = "paceline-token";

// Its status is null if no answer came.
export class ApiError extends Error {
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }
}

// The token leaves the address bar at once, and so stays out of screenshots and copied links.
export function takeTokenFromAddress() {
  const token = new URLSearchParams(location.search).get("token");
  if (token) {
    setToken(token);
    history.replaceState(null, "", location.pathname + location.hash);
  }
}

export function hasToken() {
  return Boolean(sessionStorage.getItem(KEY));
}

export function setToken(text) {
  sessionStorage.setItem(KEY, encodeURIComponent(text.split("token=").pop().trim()));
}

// An object for JSON, and a Blob for anything else.
export async function get(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null);
  return call(`${path}?${new URLSearchParams(given)}`);
}

export async function postAction(name, body = {}) {
  await call(`actions/${name}`, { method: "POST", body: JSON.stringify(body) });
}

async function call(path, options = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem(KEY) ?? ""}` };
  let response, body;
  try {
    response = await fetch(`api/v1/${path}`, { ...options, headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
    body = await (response.headers.get("Content-Type") === "application/json" ? response.json() : response.blob());
  } catch {
    throw new ApiError(null, "the server did not answer");
  }
  if (!response.ok) throw new ApiError(response.status, body.error ?? response.statusText);
  return body;
}
