// The first screen: five questions, answered live.

import { admin, get, runPath, search } from "../api.js";
import { deviceChart } from "../chart.js";
import { h } from "../dom.js";
import { count, countOf, duration, milliseconds, shortModel, unknown } from "../format.js";
import { holdBadge, holdTimes, pauseButton, remedyButtons } from "../holds.js";
import { action, badge, card, copyable, empty, heading, select, stat, table, tabs } from "../parts.js";
import { batchBadge, batchLink, finish, heldBy, progress } from "./batches.js";
import { noWorkers, replicaLine } from "./workers.js";

const RANGES = [["15", "15 min"], ["60", "1 h"], ["360", "6 h"], ["1440", "24 h"]];
const MEASURES = { first_token: "First token", per_token: "Per token" };
const ENOUGH_REQUESTS = 10;
const P99_REQUESTS = 100;

export function overview(view) {
  let [remembered, madeKey] = [{}, null];

  /** The history changes slowly, so it is cached between refreshes. */
  async function loadPast(minutes, device) {
    const which = `${minutes} ${device}`;
    if (remembered.which !== which || Date.now() > remembered.until) {
      const past = await get("history", { minutes, device });
      remembered = { which, past, until: Date.now() + Math.min(350 * past.step_s, 30_000) };
    }
    return remembered.past;
  }

  async function makeKey() {
    madeKey = (await admin("POST", "keys", { account: "admin", name: "First request" })).secret;
    return "The command has a new key in it. It will not be shown again.";
  }

  return view.live(async () => {
    const minutes = view.query.minutes ?? "15";
    const [state, past] = await Promise.all([get("overview"), loadPast(minutes, view.query.device)]);
    return [
      heading("Overview", null, tabs(RANGES, minutes, (chosen) => view.choose({ minutes: chosen }))),
      attention(state.concerns),
      state.unused && state.queues.length > 0 && firstRequest(state, madeKey, makeKey),
      h("div.columns", h("div.live", latency(state, past.latency), moving(state)), finishing(state.batches)),
      yielded(past, (device) => view.choose({ device })),
    ];
  });
}

function attention(concerns) {
  if (!concerns.length) return h("section.attention", h("div.alert", h("i.dot.working"), h("strong", "Nothing needs you now.")));
  function line({ urgent, message, page, model, hold, query }) {
    const view = h("a.button", { href: `#/${page}?${search(query)}` }, "View");
    return h(
      "div.alert",
      { "data-key": `${page} ${model} ${hold?.cause} ${search(query)}` },
      h(`i.dot.${urgent ? "broken" : "held"}`),
      h("div", message, hold && holdTimes(hold)),
      h("div.actions", (hold && remedyButtons(hold, model)) || view),
    );
  }
  const tone = concerns.some((concern) => concern.urgent) ? "broken" : "held";
  return h(`section.attention.${tone}`, h("h2", "What needs me now?"), concerns.map(line));
}

function firstRequest({ queues, admin_key_file: file }, madeKey, makeKey) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = madeKey ?? (file ? `$(cat ${quoted(file)})` : "$SLACKWATER_ADMIN_KEY");
  const command = [
    `curl ${quoted(`${location.origin}${runPath(queues[0].model)}?queueRequest=true`)}`,
    `-H "Authorization: Bearer ${key}"`,
    `-d '{"requests": [{"prompt": "Name a fruit.", "max_tokens": 32}]}'`,
  ];
  const where = madeKey ? "Run this anywhere" : "Run this on the server's machine";
  return card(
    "Queue your first request",
    !madeKey && action("Fill in a new key", makeKey),
    h("div.body", h("p.muted", `${where}, and watch it here.`), copyable(command.join(" \\\n  "))),
  );
}

function latency({ queues, replicas }, measured) {
  const cell = (timed) =>
    timed ? [h("b", milliseconds(timed.p50_ms)), h("small", timed.p99_ms === null ? `p99 needs ${P99_REQUESTS} requests` : `p99 ${milliseconds(timed.p99_ms)}`)] : unknown();

  function ofModel({ model, paused, backlog, hold }) {
    const rows = Object.keys(MEASURES).map(
      (measure) => measured.find((each) => each.model === model && each.measure === measure) ?? { measure },
    );
    const columns = [
      ["Median", (row) => MEASURES[row.measure]],
      ["Queue idle", (row) => cell(row.alone), "number"],
      ["Queue running", (row) => cell(row.beside_queue), "number"],
      ["Change", change, "number"],
    ];
    const [alone, beside] = [rows[0].alone, rows[0].beside_queue].map((timed) => timed?.requests ?? 0);
    const gateClosed = replicas.some((each) => each.model === model && each.live && each.gate_closed);
    return h(
      "div.queue",
      { "data-key": model },
      h("header", h("div", h("h3", shortModel(model)), h("small", `${count(backlog)} queued`)), hold ? holdBadge(hold) : paused && badge("paused", "held"), pauseButton(model, paused)),
      table(columns, rows),
      h("p.foot", sampleNote(alone, beside, gateClosed)),
    );
  }
  return card("Is the queue hurting live users?", null, queues.length ? queues.map(ofModel) : noWorkers());
}

function sampleNote(alone, beside, gateClosed) {
  const from = `From ${countOf(alone, "live request")} with the queue idle, and ${count(beside)} with it running.`;
  const missing = [[alone, "the queue idle"], [beside, "the queue running"]]
    .filter(([requests]) => requests < ENOUGH_REQUESTS)
    .map(([requests, state]) => `${ENOUGH_REQUESTS - requests} more with ${state}`);
  if (!missing.length) return from;
  const gate = `${gateClosed ? "The gate is closed now. " : ""}No request counts while the gate is closed, because another program slows it.`;
  return `${from} A comparison needs ${missing.join(", and ")}. ${gate}`;
}

function change({ alone, beside_queue: beside }) {
  if (!alone || !beside || Math.min(alone.requests, beside.requests) < ENOUGH_REQUESTS) return unknown();
  const added = Math.round(100 * (beside.p50_ms / alone.p50_ms - 1));
  return badge(`${added < 0 ? "−" : "+"}${Math.abs(added)}%`, added <= 10 ? "working" : added <= 25 ? "held" : "broken");
}

const moving = ({ replicas }) =>
  card("Is work moving?", h("a", { href: "#/workers" }, "Workers"), replicas.length ? h("ul.rows", replicas.map((each) => h("li", { "data-key": each.name }, replicaLine(each)))) : noWorkers());

function finishing(batches) {
  const row = (batch) =>
    h(
      "li.batch",
      { "data-key": batch.id },
      h("div.split", h("span", batchLink(batch.id), " ", batchBadge(batch), h("span.muted", ` ${batch.account}`)), finish(batch)),
      progress(batch),
      heldBy(batch),
    );
  const none = empty("No batches yet", "Submit one with ?queueRequest=true, or from the playground.");
  return card("When will my batch finish?", h("a", { href: "#/batches" }, "Batches"), batches.length ? h("ul.rows", batches.map(row)) : none);
}

function yielded(past, chooseDevice) {
  const picker = { "aria-label": "Device", onchange: (event) => chooseDevice(event.target.value) };
  return card(
    "What did idle time yield?",
    past.devices.length > 1 ? select(picker, past.devices, past.device) : h("span.muted", past.device),
    h(
      "dl.stats",
      stat("Device time put to work", duration(past.queued_s)),
      stat("Queued tokens", count(past.queued_tokens)),
      stat("Items finished", count(past.items)),
    ),
    deviceChart(past),
  );
}
