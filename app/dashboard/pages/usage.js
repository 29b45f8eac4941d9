import { get, search } from "../api.js";
import { h } from "../dom.js";
import { compact, count, dollars, percent, shortModel } from "../format.js";
import { card, check, empty, heading, stat, table } from "../parts.js";

const MOST_LINES = 500;
const GROUPS = {
  day: ["Day", (line) => line.day],
  account: ["Account", (line) => line.account],
  key: ["Key", (line) => [line.key_name, h("small", h("code", line.key))]],
  model: ["Model", (line) => shortModel(line.model)],
  tier: ["Tier", (line) => line.tier],
};
const SUMS = [["Requests", "requests"], ["Input", "prompt_tokens"], ["Of it, cached", "cached_tokens"], ["Output", "completion_tokens"]];

export function usage(view) {
  view.query.by ??= "account,model,tier";
  const chosen = () => Object.keys(GROUPS).filter((name) => view.query.by.split(",").includes(name));
  const day = (name, label) =>
    h("label.check", label, h("input", { type: "date", value: view.query[name], onchange: (event) => view.choose({ [name]: event.target.value }) }));
  const regroup = () => view.choose({ by: new FormData(filters).getAll("by").join() || "," });
  const filters = h(
    "form.filters",
    day("from", "From"),
    day("to", "To"),
    h("span.muted", "Group by"),
    Object.entries(GROUPS).map(([value, [label]]) => check(label, { name: "by", value, checked: chosen().includes(value), onchange: regroup })),
  );
  const report = view.live(async () => {
    const query = { by: chosen().join() || ",", from: view.query.from, to: view.query.to };
    const lines = await get("usage", query);
    const columns = [
      ...chosen().map((name) => GROUPS[name]),
      ...SUMS.map(([title, name]) => [title, (line) => count(line[name]), "number"]),
      ["Cost", (line) => [dollars(line.cost), line.cost !== null && unpriced(line.unpriced_requests)], "number"],
    ];
    const download = h("a.button", { href: `/admin/usage?${search({ ...query, format: "csv" })}`, download: true }, "Export CSV");
    return [
      totals(lines),
      card(
        lines.length > MOST_LINES ? `The first ${MOST_LINES} of ${count(lines.length)} lines` : "Breakdown",
        download,
        table(columns, lines.slice(0, MOST_LINES), empty("Nothing was used in these days")),
      ),
    ];
  }, 10);
  return [heading("Usage and cost", "By day in UTC. Each token costs what its model's price was at the time."), filters, report];
}

const unpriced = (requests) => requests > 0 && h("small", `${count(requests)} requests had no price`);

function totals(lines) {
  const sum = (name) => lines.reduce((total, line) => total + line[name], 0);
  const priced = lines.some((line) => line.cost !== null);
  const prompt = sum("prompt_tokens");
  const stats = h(
    "dl.stats",
    stat("Cost", dollars(priced ? sum("cost") : null), priced ? unpriced(sum("unpriced_requests")) : h("a", { href: "#/models" }, "Set prices")),
    stat("Requests", count(sum("requests"))),
    stat("Input tokens", compact(prompt), prompt > 0 && `${percent(sum("cached_tokens") / prompt)} cached`),
    stat("Output tokens", compact(sum("completion_tokens"))),
  );
  return card(null, null, stats);
}
