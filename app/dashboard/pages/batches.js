import { get } from "../api.js";
import { h } from "../dom.js";
import { count, duration, shortModel, unknown, when } from "../format.js";
import { badge, bar, card, empty, heading, pager, select, table } from "../parts.js";

const PAGE = 25;
const TONES = { running: "active", succeeded: "working", failed: "broken" };
const STATUSES = [
  ["", "Any status"], ["open", "Unfinished"], ["queued", "Queued"], ["running", "Running"], ["succeeded", "Succeeded"],
  ["with_failures", "With failed items"], ["failed", "Failed"], ["cancelled", "Cancelled"],
];

export const statusBadge = (status) => badge(status, TONES[status] ?? "idle");
export const batchLink = (id) => h("a.id", { href: `#/batches/${id}`, title: id }, id.slice(0, 8));

export function progress({ progress: { total, succeeded, failed, cancelled } }) {
  return h(
    "div.progress",
    bar([succeeded / total || 0, "queued"], [failed / total || 0, "failed"]),
    h("small", `${count(succeeded + failed)} of ${count(total)}`, failed > 0 && h("span.bad", ` · ${count(failed)} failed`), cancelled > 0 && ` · ${count(cancelled)} cancelled`),
  );
}

export function finish({ ended_at: ended, seconds_left: left }) {
  if (ended) return h("span.muted", "ended ", when(ended));
  return left === null ? h("span.muted", "time left ", unknown()) : h("b", `about ${duration(left)} left`);
}

export async function batches(view) {
  const models = (await get("models")).map((model) => model.name);
  const filter = (name, label) => ({
    "aria-label": label,
    oninput: (event) => view.choose({ [name]: event.target.value, after: "" }),
  });
  const columns = [
    ["Batch", (batch) => batchLink(batch.id)],
    ["Status", (batch) => statusBadge(batch.status)],
    ["Account", (batch) => batch.account],
    ["Model", (batch) => shortModel(batch.model)],
    ["Progress", progress, "wide"],
    ["Submitted", (batch) => when(batch.created_at)],
    ["Finish", finish, "number"],
  ];
  const list = view.live(async () => {
    const { q, status, model, after } = view.query;
    const found = await get("batches", { q, status, model, after, limit: PAGE + 1 });
    const none = q || status || model ? empty("No batch matches") : empty("No batches yet", "Submit one with ?queueRequest=true, or from the playground.");
    const next = found.length > PAGE && (() => view.choose({ after: found[PAGE - 1].id }));
    return card(null, null, table(columns, found.slice(0, PAGE), none), pager(after ? () => view.choose({ after: "" }) : null, next));
  });
  return [
    heading("Batches", "Queued work from every account."),
    h(
      "div.filters",
      h("input", { type: "search", placeholder: "Batch id, account, model or key id", value: view.query.q, ...filter("q", "Search") }),
      select(filter("status", "Status"), STATUSES, view.query.status),
      select(filter("model", "Model"), [["", "Any model"], ...models], view.query.model),
    ),
    list,
  ];
}
