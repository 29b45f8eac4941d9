// One batch, item by item.

import { admin, get } from "../api.js";
import { h } from "../dom.js";
import { count, percent, shortModel, when } from "../format.js";
import { action, card, dangerous, dialog, empty, heading, pager, stat, table, tabs } from "../parts.js";
import { finish, progress, statusBadge } from "./batches.js";

const PAGE = 25;

export function batch(view) {
  const path = `batches/${view.id}`;

  async function showWhole({ index }) {
    const [item] = await get(`${path}/items`, { start: index, limit: 1, characters: 1_000_000 });
    const parts = [["Reference", item.external_reference], ["Input", item.input], ["Output", item.output], ["Error", item.error]];
    const body = parts.map(([title, text]) => text !== null && [h("h3", title), h("pre.text", text)]);
    dialog(`Item ${index}`, [body, item.cut && h("p.muted", "Only the first million characters are shown.")]);
  }

  const columns = [
    ["Item", (item) => [action(String(item.index), () => showWhole(item), "link"), h("small.clamp", item.external_reference)]],
    ["Status", (item) => statusBadge(item.status)],
    ["Input", (item) => h("p.clamp", item.input), "half"],
    ["Output", (item) => h(item.status === "failed" ? "p.clamp.bad" : "p.clamp", item.output ?? item.error), "half"],
    ["Tokens", ({ usage }) => usage && `${count(usage.prompt_tokens)} → ${count(usage.completion_tokens)}`, "number"],
  ];

  return view.live(async () => {
    const { only = "", start } = view.query;
    const [batch, items] = await Promise.all([get(path), get(`${path}/items`, { only, start, limit: PAGE + 1, characters: 400 })]);
    const { prompt_tokens: prompt, cached_tokens: cached, completion_tokens: completion } = batch.usage;
    const next = items.length > PAGE && (() => view.choose({ start: items[PAGE].index }));
    return [
      heading(["Batch ", batch.id.slice(0, 8), " ", statusBadge(batch.status)], h("code", batch.id), buttons(batch, path)),
      card(
        null,
        null,
        h("div.body", batch.problem ? h("p.bad", batch.problem) : progress(batch)),
        h(
          "dl.stats.small",
          stat("Account", batch.account, h("span", { title: batch.key }, `${batch.key.slice(0, 12)}…`)),
          stat("Model", shortModel(batch.model)),
          stat("Submitted", when(batch.created_at)),
          stat("Finish", finish(batch)),
          stat("Tokens in, out", `${count(prompt)} → ${count(completion)}`, prompt > 0 && `${percent(cached / prompt)} of the input cached`),
          stat("Webhooks", h("a", { href: `#/webhooks?batch=${batch.id}` }, "Deliveries")),
        ),
      ),
      card(
        "Items",
        tabs([["", "All"], ["running", "Running"], ["failed", "Failed"]], only, (chosen) => view.choose({ only: chosen, start: "" })),
        table(columns, items.slice(0, PAGE), empty(`No ${only} items`)),
        pager(start ? () => view.choose({ start: "" }) : null, next),
      ),
    ];
  }, 1.5);
}

function buttons({ ended_at: ended, progress: { failed, cancelled } }, path) {
  async function retry() {
    location.hash = `#/batches/${(await admin("POST", `${path}/retry`)).id}`;
    return "They are queued as this new batch.";
  }
  async function remove() {
    await admin("DELETE", path);
    location.hash = "#/batches";
    return "The batch is deleted.";
  }
  const cancel = () => admin("POST", `${path}/cancel`).then(() => "The batch is cancelled.");
  return [
    h("a.button", { href: `/admin/${path}/results.jsonl`, download: true }, "Download results"),
    ended && failed + cancelled > 0 && action(`Retry ${count(failed + cancelled)} ${cancelled ? "unanswered" : "failed"}`, retry, "primary"),
    ended
      ? dangerous("Delete", "Delete this batch?", "Its prompts and results are removed for good.", remove)
      : dangerous("Cancel batch", "Cancel this batch?", "Finished items keep their results. The rest will not run.", cancel),
  ];
}
