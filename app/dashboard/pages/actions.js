import { get } from "../api.js";
import { when } from "../format.js";
import { card, empty, heading, pager, table } from "../parts.js";

const PAGE = 50;
const COLUMNS = [
  ["When", (entry) => when(entry.at)],
  ["Action", (entry) => entry.action, "long"],
  ["From", (entry) => entry.source, "number"],
];

export const actions = (view) => [
  heading("Admin log", "Every change made here, through the admin API or from the command line."),
  view.live(async () => {
    const entries = await get("actions", { before: view.query.before, limit: PAGE + 1 });
    const first = view.query.before ? () => view.choose({ before: "" }) : null;
    const next = entries.length > PAGE && (() => view.choose({ before: entries[PAGE - 1].id }));
    return card(null, null, table(COLUMNS, entries.slice(0, PAGE), empty("Nothing yet")), pager(first, next));
  }, 5),
];
