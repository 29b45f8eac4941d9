// Calls to the server. The login is a cookie that scripts cannot read; the header shows that a call is this page's.

const TIMEOUT_MS = 30_000;

/** The server answered, with an error. */
export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** No answer came. A change that was sent may have been made all the same. */
export class NoAnswer extends Error {}

export async function send(method, path, body, signal) {
  const answer = await fetch(path, {
    method,
    signal,
    headers: { "x-slackwater-dashboard": "1", "content-type": "application/json" },
    body: body && JSON.stringify(body),
  });
  if (answer.status === 401) location.reload();
  if (answer.ok) return answer;
  const told = await answer.json().catch(() => ({}));
  const message = told.messages?.[0] ?? told.errors?.[0].message ?? told.error?.message;
  throw new Refusal(message ?? `The server answered ${answer.status}.`, answer.status);
}

export async function admin(method, path, body) {
  const reads = method === "GET";
  try {
    return await (await send(method, `/admin/${path}`, body, AbortSignal.timeout(reads ? TIMEOUT_MS : 4 * TIMEOUT_MS))).json();
  } catch (error) {
    if (error instanceof Refusal) throw error;
    throw new NoAnswer(reads ? "The server does not answer." : "The server did not answer, so this may or may not have been done.");
  }
}

export const get = (path, query = {}) => admin("GET", `${path}?${search(query)}`);
export const search = (query) => new URLSearchParams(Object.entries(query).filter(([, value]) => value));
export const modelPath = (model, part) => `models/${encodeURIComponent(model)}/${part}`;
export const runPath = (model) => `/client/v4/accounts/local/ai/run/${model.split("/").map(encodeURIComponent).join("/")}`;
