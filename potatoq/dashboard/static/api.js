// Addresses are relative, so the dashboard works wherever it is mounted.

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function request(path, options) {
  const response = await fetch(`api/${path}`, options).catch(() => {
    throw new ApiError(0, "The dashboard's server does not answer. Check that it is running.");
  });
  if (response.ok) return response.json();
  if (response.status === 401 && !path.startsWith("sign-in")) dispatchEvent(new Event("signed-out"));
  const body = await response.json().catch(() => ({}));
  throw new ApiError(response.status, body.detail ?? `The server answered ${response.status}. See its log.`);
}

export function get(path, query = {}) {
  return request(`${path}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(60_000) });
}

export function post(path, body = {}) {
  const headers = { "Content-Type": "application/json", "X-Requested-With": "fetch" };
  return request(path, { method: "POST", headers, body: JSON.stringify(body) });
}
