import { get, search } from "../api.js";
import { h } from "../dom.js";
import { count, countOf, dollars, percent, shortModel } from "../format.js";
import { card, check, empty, heading, pager, stat, table } from "../parts.js";

const PAGE = 100;
const GROUPS = {
  day: ["Day", (line) => line.day],
  account: ["Account", (line) => line.account, "name"],
  key: ["Key", (line) => [line.key_name, h("small", h("code", line.key))], "name"],
  model: ["Model", (line) => shortModel(line.model), "name"],
  tier: ["Tier", (line) => (line.tier === "sync" ? "live" : line.tier)],
};
const SUMS = [["Requests", "requests"], ["Input", "prompt_tokens"], ["Of it, cached", "cached_tokens"], ["Output", "completion_tokens"]];

export function usage(view) {
  view.query.by ??= "account,model,tier";
  const chosen = () => Object.keys(GROUPS).filter((name) => view.query.by.split(",").includes(name));
  const [from, to] = ["from", "to"].map((name) => {
    const choose = (event) => view.choose({ [name]: event.target.value });
    // A date that is half typed fires no change event.
    const onkeyup = (event) => event.target.value || choose(event);
    return h("input", { type: "date", max: "9999-12-31", value: view.query[name], onchange: choose, onkeyup });
  });
  const regroup = () => view.choose({ by: new FormData(filters).getAll("by").join() || "," });
  const filters = h(
    "form.filters",
    h("label.check", "From", from),
    h("label.check", "To", to),
    h("span.muted", "Group by"),
    Object.entries(GROUPS).map(([value, [label]]) => check(label, { name: "by", value, checked: chosen().includes(value), onchange: regroup })),
  );
  const report = view.live(async () => {
    const problem = periodProblem(from, to);
    if (problem) return card(null, null, h("p.body.bad", { role: "alert" }, problem));
    const query = { by: chosen().join() || ",", from: from.value, to: to.value };
    const lines = await get("usage", query);
    const start = Number(view.cursors.at(-1)) || 0;
    const columns = [
      ...chosen().map((name) => GROUPS[name]),
      ...SUMS.map(([title, name]) => [title, (line) => count(line[name]), "number"]),
      ["Cost", (line) => [dollars(line.cost), line.cost !== null && unpriced(line.unpriced_requests)], "number"],
    ];
    const download = h("a.button", { href: `/admin/usage?${search({ ...query, format: "csv" })}`, download: true }, "Export CSV");
    return [
      totals(lines),
      card(
        [`From ${query.from || "the first day"} to ${query.to || "today"}`, h("span.muted", ` · ${countOf(lines.length, "line")}`)],
        download,
        table(columns, lines.slice(start, start + PAGE), empty("Nothing was used in these days")),
        pager(view, start + PAGE < lines.length ? start + PAGE : null),
      ),
    ];
  }, 10);
  return [heading("Usage and cost", "By day in UTC. Each token costs what its model's price was at the time."), filters, report];
}

function periodProblem(from, to) {
  if (!from.validity.valid) return "“From” is not a whole date. Complete it, or clear it.";
  if (!to.validity.valid) return "“To” is not a whole date. Complete it, or clear it.";
  return from.value && to.value && from.value > to.value ? "“From” is after “To”. Change one of them." : null;
}

const unpriced = (requests) => requests > 0 && h("small", `${countOf(requests, "request")} had no price`);

function totals(lines) {
  const sum = (name) => lines.reduce((total, line) => total + line[name], 0);
  const priced = lines.some((line) => line.cost !== null);
  const prompt = sum("prompt_tokens");
  const stats = h(
    "dl.stats",
    stat("Cost", dollars(priced ? sum("cost") : null), priced ? unpriced(sum("unpriced_requests")) : h("a", { href: "#/models" }, "Set prices")),
    stat("Requests", count(sum("requests"))),
    stat("Input tokens", count(prompt), prompt > 0 && `${percent(sum("cached_tokens") / prompt)} cached`),
    stat("Output tokens", count(sum("completion_tokens"))),
  );
  return card(null, null, stats);
}
