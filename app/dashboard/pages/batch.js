// One batch, item by item.

import { admin, get } from "../api.js";
import { h, update } from "../dom.js";
import { count, countOf, dateTime, dollars, percent, shortIds, shortModel, when } from "../format.js";
import { cancelButton, holdNotice, priorityButton } from "../holds.js";
import { action, card, dangerous, dialog, empty, heading, pager, perform, stat, table, tabs } from "../parts.js";
import { batchBadge, batchLink, finish, progress, statusBadge } from "./batches.js";

const PAGE = 25;
const REFRESH_S = 1.5;

export function batch(view) {
  const path = `batches/${view.id}`;
  const columns = (held) => [
    ["Item", (item) => [action(`Item ${item.index}`, () => showItem(path, item.index)), h("small.clamp", item.external_reference)]],
    ["Status", (item) => statusBadge(item.expired ? "expired" : held && item.status === "running" ? "claimed" : item.status)],
    ["Input", (item) => h("p.clamp", item.input), "half"],
    ["Output", (item) => h(item.status === "failed" && !item.expired ? "p.clamp.bad" : "p.clamp", item.output ?? item.error), "half"],
    ["Tokens", ({ usage }) => usage && `${count(usage.prompt_tokens)} → ${count(usage.completion_tokens)}`, "number"],
  ];

  async function render() {
    const { only = "" } = view.query;
    const query = { only, start: view.cursors.at(-1), limit: PAGE + 1, characters: 400 };
    const [batch, items] = await Promise.all([get(path), get(`${path}/items`, query)]);
    const otherId = batch.openai_id ?? batch.anthropic_id;
    const ids = [h("code", batch.id), otherId && [" · ", h("code", otherId)]];
    return [
      heading(["Batch ", batch.id.slice(0, 8), " ", batchBadge(batch)], ids, buttons(batch, path)),
      batch.hold && holdNotice(batch.hold, batch.model, batch),
      card(null, null, h("div.body", progress(batch), batch.warning && h("p.bad", batch.warning)), h("dl.stats.small", facts(batch))),
      batch.progress.total > 0 &&
        card(
          "Items",
          tabs([["", "All"], ["running", "Running"], ["failed", "Failed"]], only, (chosen) => view.choose({ only: chosen })),
          table(columns(batch.hold), items.slice(0, PAGE), empty(`No ${only} items`), (item) => perform(() => showItem(path, item.index))),
          pager(view, items[PAGE]?.index ?? null),
        ),
    ];
  }

  const gone = [heading("Batch"), card(null, null, empty("No batch has this id", "It may have been deleted, or have passed the time for which batches are kept."))];
  return view.live(() => render().catch((error) => (error.status === 404 ? gone : Promise.reject(error))), REFRESH_S);
}

function facts(batch) {
  const { prompt_tokens: prompt, cached_tokens: cached, completion_tokens: completion } = batch.usage;
  return [
    stat("Account", batch.account, h("span", { title: batch.key }, `${batch.key.slice(0, 12)}…`)),
    batch.model && stat("Model", shortModel(batch.model)),
    stat("Submitted", when(batch.created_at)),
    stat("Priority", count(batch.priority)),
    batch.not_before && stat("Not before", when(batch.not_before), dateTime(batch.not_before)),
    batch.deadline && stat("Deadline", when(batch.deadline), dateTime(batch.deadline)),
    stat("Finish", finish(batch)),
    stat("Tokens in, out", `${count(prompt)} → ${count(completion)}`, prompt > 0 && `${percent(cached / prompt)} of the input cached`),
    stat("Cost", dollars(batch.cost)),
    batch.retry_of && stat("Retry of", batchLink(batch.retry_of)),
    batch.retried_as && stat("Retried as", batchLink(batch.retried_as)),
    stat("Webhooks", h("a", { href: `#/webhooks?batch=${batch.id}` }, "Deliveries")),
  ].filter(Boolean);
}

/** The dialog follows the item until it has its result. */
async function showItem(path, index) {
  const [body, trouble] = [h("div.live"), h("p.error")];
  let timer;

  async function load() {
    const [item] = await get(`${path}/items`, { start: index, limit: 1, characters: 1_000_000 });
    const parts = [["Reference", item.external_reference], ["Input", item.input], ["Output", item.output], ["Error", item.error]];
    const unfinished = ["waiting", "running"].includes(item.status);
    update(
      body,
      parts.map(([title, text]) => text !== null && h("div", { "data-key": title }, h("h3", title), h("pre.text", text))),
      unfinished && h("p.muted", "It has no result yet. That will appear here."),
      item.cut && h("p.muted", "Only the first million characters are shown."),
    );
    update(trouble);
    return unfinished;
  }

  function follow(unfinished) {
    const failed = (error) => {
      update(trouble, error.message);
      return true;
    };
    if (unfinished && body.isConnected) timer = setTimeout(() => load().catch(failed).then(follow), 1000 * REFRESH_S);
  }

  const unfinished = await load();
  if (document.querySelector("dialog")) return; // A double click on the row has opened it already.
  const closed = dialog(`Item ${index}`, [body, trouble]);
  follow(unfinished);
  await closed;
  clearTimeout(timer);
}

/** A button that is the remedy for the batch's hold is in the hold's notice instead. */
function buttons(batch, path) {
  const { ended_at: ended, progress: { succeeded, failed, cancelled } } = batch;
  async function retry() {
    const { id, message } = await admin("POST", `${path}/retry`);
    location.hash = `#/batches/${id}`;
    return shortIds(message);
  }
  async function remove() {
    await admin("DELETE", path);
    location.hash = "#/batches";
    return "The batch is deleted.";
  }
  const download = ended ? "Download results" : `Download the ${countOf(succeeded + failed, "result")} so far`;
  const retryLabel = `Retry ${count(failed + cancelled)} ${cancelled ? "unanswered" : "failed"}`;
  return [
    succeeded + failed + cancelled > 0 && h("a.button", { href: `/admin/${path}/results.jsonl`, download: true }, download),
    batch.retried_as
      ? h("a.button", { href: `#/batches/${batch.retried_as}`, "data-key": "retry" }, "Go to its retry")
      : ended && failed + cancelled > 0 && action(retryLabel, retry, "primary"),
    !ended && batch.hold?.cause !== "behind" && priorityButton(batch),
    ended
      ? dangerous("Delete", "Delete this batch?", "Its prompts and results are removed for good.", remove)
      : !(batch.hold?.cause === "not_due" && batch.hold.until) && cancelButton(batch),
  ];
}
