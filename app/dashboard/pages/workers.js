import { admin, get } from "../api.js";
import { h } from "../dom.js";
import { count, gigabytes, milliseconds, percent, shortModel, unknown } from "../format.js";
import { bar, card, dangerous, empty, heading, stat } from "../parts.js";

export const noWorkers = () => empty("No worker is up", "Start one with slackwater serve or slackwater worker. An on-demand model has one only while it is loaded.");

export const replicaLine = ({ name, model, tone, sentence, role }) =>
  h("div.replica", h(`i.dot.${tone}`), h("div", h("b", sentence), h("small", shortModel(model), ` on ${name.replace(`/${model}`, "")}`, role !== "both" && `, for ${role}`)));

export const workers = (view) => [
  heading("Workers", "One for each model on each device."),
  view.live(async () => {
    const { replicas } = await get("overview");
    return replicas.length ? replicas.map((each) => worker(each, replicas)) : card(null, null, noWorkers());
  }),
];

function drainWarning({ id, model }, replicas) {
  const only = !replicas.some((each) => each.id !== id && each.model === model && each.live && !each.draining);
  return [
    only && h("strong.bad", `This is the only worker of ${model}. Until another starts, its live requests are refused and its queued work waits.`),
    "The worker gives its queued items back, finishes its live requests, and exits. If its model is on demand, its device loads no other.",
    "The dashboard cannot bring it back: restart slackwater serve or slackwater worker on its machine. The gateway keeps running.",
  ];
}

function worker(replica, replicas) {
  const now = (replica.live && replica.snapshot) || {};
  const drain = () => admin("POST", `workers/${replica.id}/drain`).then(() => `${replica.name} has been told to drain.`);
  const gate = replica.live ? (replica.gate_closed ? "Closed" : "Open") : unknown();
  return h(
    "section.card",
    { "data-key": replica.name },
    h("header", replicaLine(replica), replica.live && !replica.draining && dangerous("Drain", `Drain ${replica.name}?`, drainWarning(replica, replicas), drain)),
    h(
      "dl.stats.small",
      stat("Device", now.device_label?.replace(/^the /, "") ?? unknown(), now.device_product ?? replica.url),
      now.ranks?.length > 0 && stat("Ranks", count(now.ranks.length), `${now.expert_parallel ? "expert" : "tensor"} parallel, on ${rankDevices(now.ranks)}`),
      replica.role === "prefill" && stat("Role", "Prefill", "computes long prompts"),
      replica.role === "decode" && stat("Role", "Decode", "imports long prompts"),
      now.preemption === "plugin" && stat("Scheduler", "Plug-in", "queued work waits inside vLLM"),
      now.preemption === "abort" && stat("Scheduler", "The server's own", "live work aborts queued work"),
      gauge("Memory", now.memory_used, now.memory_total, gigabytes),
      now.sm_activity != null && stat("SM activity", percent(now.sm_activity), "of multiprocessors"),
      gauge("KV cache in use", now.kv_in_use, now.kv_tokens, count, " tokens"),
      stat("Cache hit rate", percent(now.cache_hit_rate), "of prompt tokens"),
      stat("Gate", gate, ["others' load ", percent(now.others)]),
      stat("Live requests", count(now.sync_requests), `${count(replica.leased_items)} queued items held`),
      now.transfers && transfers(now.transfers),
    ),
  );
}

const rankDevices = (labels) => [...new Set(labels)].join(", ");

function transfers({ outcomes, tokens, bytes, nixl_bytes, seconds }) {
  const ended = Object.entries(outcomes);
  const total = ended.reduce((sum, [, number]) => sum + number, 0);
  const byOutcome = ended.map(([outcome, number]) => `${count(number)} ${outcome.replace("_", " ")}`).join(", ");
  return [
    stat("KV transfers", count(total), byOutcome),
    total > 0 && stat("Imported tokens", count(tokens), `${gigabytes(bytes)}, ${percent(bytes && nixl_bytes / bytes)} by NIXL`),
    total > 0 && stat("Transfer time", milliseconds((1000 * seconds) / total), "on average, with the prefill"),
  ];
}

function gauge(label, used, total, format, unit = "") {
  if (!total) return stat(label, unknown());
  return stat(label, [percent(used / total), bar([used / total, "sync"])], `${format(used)} of ${format(total)}${unit}`);
}
