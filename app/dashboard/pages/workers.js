import { admin, get } from "../api.js";
import { h } from "../dom.js";
import { compact, count, gigabytes, percent, shortModel, unknown } from "../format.js";
import { bar, card, dangerous, empty, heading, stat } from "../parts.js";

export const noWorkers = () => empty("No worker is up", "Start one with slackwater serve or slackwater worker.");

export const replicaLine = ({ name, model, tone, sentence }) =>
  h("div.replica", h(`i.dot.${tone}`), h("div", h("b", sentence), h("small", shortModel(model), ` on ${name.replace(`/${model}`, "")}`)));

export const workers = (view) => [
  heading("Workers", "One for each model on each device."),
  view.live(async () => {
    const { replicas } = await get("overview");
    return replicas.length ? replicas.map(worker) : card(null, null, noWorkers());
  }),
];

function worker(replica) {
  const now = (replica.live && replica.snapshot) || {};
  const drain = () => admin("POST", `workers/${replica.id}/drain`).then(() => "The worker is draining.");
  const consequence = "It gives its queued items back, finishes its live requests, and exits. If it is the last worker of its command, that command stops, and must be started again on its machine.";
  const gate = replica.live ? (replica.gate_closed ? "Closed" : "Open") : unknown();
  return h(
    "section.card",
    h("header", replicaLine(replica), replica.live && !replica.draining && dangerous("Drain", `Drain ${replica.name}?`, consequence, drain)),
    h(
      "dl.stats.small",
      stat("Device", now.device_label?.replace(/^the /, "") ?? unknown(), now.device_product ?? replica.url),
      gauge("Memory", now.memory_used, now.memory_total, gigabytes),
      now.sm_activity != null && stat("SM activity", percent(now.sm_activity), "of multiprocessors"),
      gauge("KV cache in use", now.kv_in_use, now.kv_tokens, compact, " tokens"),
      stat("Cache hit rate", percent(now.cache_hit_rate), "of prompt tokens"),
      stat("Gate", gate, ["others' load ", percent(now.others)]),
      stat("Live requests", count(now.sync_requests), `${count(replica.leased_items)} queued items held`),
    ),
  );
}

function gauge(label, used, total, format, unit = "") {
  if (!total) return stat(label, unknown());
  return stat(label, [percent(used / total), bar([used / total, "sync"])], `${format(used)} of ${format(total)}${unit}`);
}
