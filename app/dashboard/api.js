// Calls to the server. The login is a cookie that scripts cannot read; the header shows that a call is this page's.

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
  throw new Error(message ?? `The server answered ${answer.status}.`);
}

export const admin = async (method, path, body) => (await send(method, `/admin/${path}`, body)).json();
export const get = (path, query = {}) => admin("GET", `${path}?${search(query)}`);
export const search = (query) => new URLSearchParams(Object.entries(query).filter(([, value]) => value));
export const modelPath = (model, part) => `models/${encodeURIComponent(model)}/${part}`;
export const runPath = (model) => `/client/v4/accounts/local/ai/run/${model.split("/").map(encodeURIComponent).join("/")}`;
