import { get } from "../api.js";
import { h, update } from "../dom.js";
import { count, duration, shortModel, unknown, when } from "../format.js";
import { holdBadge, holdTimes, remedyButtons } from "../holds.js";
import { badge, bar, card, empty, heading, pager, select, table } from "../parts.js";

const PAGE = 25;
const TONES = { running: "active", succeeded: "working", failed: "broken", refused: "broken", expired: "held" };
const STATUSES = [
  ["", "Any status"], ["open", "Unfinished"], ["queued", "Not started"], ["running", "Started"], ["succeeded", "Succeeded"],
  ["with_failures", "With failed items"], ["failed", "Failed or refused"], ["cancelled", "Cancelled"], ["expired", "Expired"],
];

export const statusBadge = (status) => badge(status, TONES[status] ?? "idle");
export const batchLink = (id) => h("a.id", { href: `#/batches/${id}`, title: id }, id.slice(0, 8));

export function batchBadge({ status, hold, ending, validating }) {
  if (hold) return holdBadge(hold);
  return statusBadge(validating ? "validating" : ending === "invalid" ? "refused" : (ending ?? status));
}

export function progress({ progress: { total, succeeded, failed, cancelled }, hold, ending, problem, validating }) {
  if (problem) return h("p.bad.name", `Its file was refused. ${problem}`);
  if (!total) return h("p.muted", validating ? "Its file is being read." : "It ended before its file had been read.");
  return h(
    "div.progress",
    bar([succeeded / total, hold ? "others" : "queued"], [failed / total, "failed"]),
    h(
      "small",
      `${count(succeeded + failed)} of ${count(total)}`,
      failed > 0 && h("span.bad", ` · ${count(failed)} failed`),
      cancelled > 0 && ` · ${count(cancelled)} ${ending}`,
    ),
  );
}

export function finish({ ended_at: ended, seconds_left: left, hold, warning }) {
  if (ended) return h("span.muted", "ended ", when(ended));
  const estimate = left === null ? h("span.muted", hold ? "no estimate while held" : ["time left ", unknown()]) : h("b", `about ${duration(left)} left`);
  return h("span", estimate, warning && h("small.bad", { title: warning }, "may miss its deadline"));
}

/** What holds a batch, for a row of a list. */
export const heldBy = (batch) =>
  batch.hold && h("div.held-by", h("div", h("small", batch.hold.message), holdTimes(batch.hold)), h("div.actions", remedyButtons(batch.hold, batch.model, batch)));

const COLUMNS = [
  ["Batch", (batch) => [batchLink(batch.id), Boolean(batch.priority) && h("small", `priority ${count(batch.priority)}`)]],
  ["Status", batchBadge],
  ["Account", (batch) => batch.account, "name"],
  ["Model", (batch) => shortModel(batch.model), "name"],
  ["Progress", (batch) => [progress(batch), heldBy(batch)], "half"],
  ["Submitted", (batch) => when(batch.created_at)],
  ["Finish", finish, "number"],
];

export function batches(view) {
  const filter = (name, label) => ({ "aria-label": label, oninput: (event) => view.choose({ [name]: event.target.value }) });
  const modelFilter = select(filter("model", "Model"), [["", "Any model"]]);

  async function pageOf(query) {
    try {
      return await get("batches", { ...query, after: view.cursors.at(-1), limit: PAGE + 1 });
    } catch (error) {
      // The batch that this page follows has been deleted.
      if (error.status === 404 && view.cursors.length) view.choose({});
      throw error;
    }
  }

  const list = view.live(async () => {
    const { q, status, model = "" } = view.query;
    const [found, models] = await Promise.all([pageOf({ q, status, model }), get("models")]);
    const names = new Set(["", ...models.map((each) => each.name), model]);
    update(modelFilter, [...names].map((value) => h("option", { value, "data-key": value, selected: value === model }, value || "Any model")));
    const none = q || status || model ? empty("No batch matches") : empty("No batches yet", "Submit one with ?queueRequest=true, or from the playground.");
    return card(null, null, table(COLUMNS, found.slice(0, PAGE), none), pager(view, found.length > PAGE ? found[PAGE - 1].id : null));
  });
  return [
    heading("Batches", "Queued work from every account."),
    h(
      "div.filters",
      h("input", { type: "search", placeholder: "Batch id (also batch_…), account, model or key id", value: view.query.q, ...filter("q", "Search") }),
      select(filter("status", "Status"), STATUSES, view.query.status),
      modelFilter,
    ),
    list,
  ];
}
