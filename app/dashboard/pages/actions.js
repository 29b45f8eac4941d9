import { get } from "../api.js";
import { h } from "../dom.js";
import { dateTime, when } from "../format.js";
import { card, empty, heading, pager, table } from "../parts.js";

const PAGE = 50;
const BATCH_ID = /([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})/;
const withLinks = (text) => text.split(BATCH_ID).map((part, index) => (index % 2 ? h("a.id", { href: `#/batches/${part}` }, part) : part));
const COLUMNS = [
  ["When", (entry) => [when(entry.at), h("small", h("time", dateTime(entry.at)))]],
  ["Action", (entry) => withLinks(entry.action), "long"],
  ["From", (entry) => entry.source, "number"],
];

export const actions = (view) => [
  heading("Admin log", "Every change made here, through the admin API or from the command line."),
  view.live(async () => {
    const entries = await get("actions", { before: view.cursors.at(-1), limit: PAGE + 1 });
    const next = entries.length > PAGE ? entries[PAGE - 1].id : null;
    return card(null, null, table(COLUMNS, entries.slice(0, PAGE), empty("Nothing yet")), pager(view, next));
  }, 5),
];
