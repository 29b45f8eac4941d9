// Each model's scheduler controls and prices.

import { admin, get, modelPath } from "../api.js";
import { h } from "../dom.js";
import { count, milliseconds } from "../format.js";
import { action, badge, card, field, form, heading, numberInput, numberOf, table, toast } from "../parts.js";
import { noWorkers } from "./workers.js";

// [name, label, hint, what the form multiplies it by]
const CONTROLS = [
  ["slack", "Slack, %", "How much queued tokens may lengthen a step that has live work.", 100],
  ["token_target_ms", "Token target, ms", "Queued work may fill each live token's time up to this, if that is more than slack allows. Empty sets none.", 1],
  ["max_queued", "Cap on queued items", "How many may run at once on a replica. Empty leaves it to the slots.", 1],
  ["min_share", "Least share, %", "What a starved queue gets of the device. 0 makes priority strict.", 100],
  ["max_wait_s", "Longest wait, s", "How long the queue may get less than that.", 1],
  ["gate_close", "Gate closes above, %", "Other processes' load that pauses the queue. 100 never does.", 100],
  ["gate_open", "Gate opens below, %", "The load at which it goes on.", 100],
];
const PRICES = [
  ["input", "Input, $", "Per million tokens.", 1],
  ["cached_input", "Cached input, $", "Per million read from the prefix cache.", 1],
  ["output", "Output, $", "Per million tokens.", 1],
  ["queued_discount", "Queued discount, %", "Taken off flex and batch work.", 100],
];

export function pauseButton(model, paused) {
  const change = () => admin("PATCH", modelPath(model, "controls"), { paused: !paused });
  const told = paused ? "Queued work goes on." : "Queued work is paused.";
  return action(paused ? "Resume" : "Pause", () => change().then(() => told), paused ? "primary" : "plain");
}

export async function models(view) {
  const listed = await get("models");
  return [
    heading("Models", "How much of its device each model's queue may take, and what its tokens cost."),
    listed.length ? listed.map((model) => ofModel(view, model)) : card(null, null, noWorkers()),
  ];
}

function ofModel(view, { name, aliases, context_length: context, controls, prices, abilities }) {
  const generates = abilities.task === "generate";
  const shown = CONTROLS.filter(([control]) => generates || control !== "token_target_ms");
  const estimates = generates && view.live(async () => targetEstimates(name, (await get("overview")).replicas), 5);
  const pausing = view.live(async () => {
    const { paused } = await get(modelPath(name, "controls"));
    return h("div.actions", paused && badge("paused", "held"), pauseButton(name, paused));
  }, 5);

  async function saveControls(data) {
    // Only what was edited, so that a change made elsewhere since the page loaded stays.
    const edited = Object.entries(read(shown, data)).filter(([control, value]) => value !== controls[control]);
    await admin("PATCH", modelPath(name, "controls"), Object.fromEntries(edited));
    Object.assign(controls, Object.fromEntries(edited));
    toast("The controls are in force.");
  }

  async function savePrices(data) {
    const given = read(PRICES, data);
    const none = [given.input, given.cached_input, given.output].every((price) => price === null);
    await (none ? admin("DELETE", modelPath(name, "prices")) : admin("PUT", modelPath(name, "prices"), given));
    toast(none ? "The model has no prices." : "The prices apply from now on. Past cost stays as it was.");
  }

  const about = [`Context of ${count(context)} tokens`, ...aliases.map((alias) => `also ${alias}`)].join(" · ");
  return h(
    "section.card",
    h("header", h("div", h("h2", name), h("small", about)), pausing),
    h(
      "div.halves",
      form(saveControls, [h("h3", "Scheduler"), h("div.controls", inputs(shown, controls), estimates)], h("button", "Save controls")),
      form(savePrices, [h("h3", "Prices"), inputs(PRICES, prices ?? { queued_discount: 0.5 })], h("button", "Save prices")),
    ),
  );
}

/** A replica's first estimate is for slack alone. */
function targetEstimates(model, replicas) {
  const reporting = replicas.filter((each) => each.model === model && each.live && each.snapshot?.target_estimates.length);
  const rows = reporting.flatMap(({ name, snapshot }) =>
    snapshot.target_estimates.map(([ms, rate], index) => ({ name, ms, rate, bySlack: index === 0 })),
  );
  const columns = [
    reporting.length > 1 && ["Replica", ({ name }) => name.replace(`/${model}`, "")],
    ["Time per live token", ({ ms, bySlack }) => [milliseconds(ms), bySlack && " (slack alone)"]],
    ["Queued tokens a second", ({ rate }) => count(rate)],
  ];
  const about = rows.length
    ? "Estimates, from measured step times and the latest live traffic."
    : "There is no estimate until a replica has timed live tokens.";
  return h("div.estimates", h("h3", "What a token target would buy"), h("small", about), table(columns.filter(Boolean), rows, null));
}

const scaled = (value, by) => (value === null || value === undefined ? null : Number((value * by).toPrecision(12)));

const inputs = (fields, values) =>
  h("div.fields", fields.map(([name, label, hint, by]) => field(label, numberInput(name, scaled(values[name], by)), hint)));

const read = (fields, data) =>
  Object.fromEntries(fields.map(([name, , , by]) => [name, scaled(numberOf(data.get(name)), 1 / by)]));
