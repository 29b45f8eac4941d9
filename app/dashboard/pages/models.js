// Each model's state, scheduler controls and prices.

import { admin, get, modelPath } from "../api.js";
import { h, update } from "../dom.js";
import { count, milliseconds } from "../format.js";
import { Fields, numberField, percentField, textField } from "../forms.js";
import { holdBadge, holdTimes, pauseButton } from "../holds.js";
import { addButton, loadBadge, loadNote, removeButton } from "../on_demand.js";
import { badge, card, form, heading, refresh, table, toast } from "../parts.js";
import { noWorkers } from "./workers.js";

const NO_PRICES = { queued_discount: 0.5 };

const controlFields = (generates) =>
  [
    percentField("slack", "Slack", "How much queued tokens may lengthen a step that has live work."),
    generates && numberField("token_target_ms", "Token target, ms", "Queued work may fill each live token's time up to this, if that is more than slack allows. Empty sets none."),
    numberField("max_queued", "Cap on queued items", "How many may run at once on a replica. Empty leaves it to the slots."),
    percentField("min_share", "Least share", "What a starved queue gets of the device. 0 makes priority strict."),
    numberField("max_wait_s", "Longest wait, s", "How long the queue may get less than that."),
    percentField("gate_close", "Gate closes above", "Other processes' load that pauses the queue. 100 never does."),
    percentField("gate_open", "Gate opens below", "The load at which it goes on."),
    textField("hours", "Hours", "When queued work may run, such as Mon-Fri 19:00-07:00, Sat-Sun 00:00-24:00.", { empty: null, placeholder: "Always" }),
    textField("time_zone", "Time zone", "The zone of those hours, such as Europe/Paris.", { empty: "UTC" }),
  ].filter(Boolean);

const priceFields = () => [
  numberField("input", "Input, $", "Per million tokens. Empty all three prices to remove them."),
  numberField("cached_input", "Cached input, $", "Per million read from the prefix cache."),
  numberField("output", "Output, $", "Per million tokens."),
  percentField("queued_discount", "Queued discount", "Taken off flex and batch work."),
];

export function models(view) {
  // A card outlasts the refreshes, so that what is being typed in it does too.
  const cards = new Map();
  let wanted = [view.take("model"), view.take("edit")];
  return [
    heading("Models", "How much of its device each model's queue may take, and what its tokens cost.", addButton()),
    view.live(async () => {
      const [listed, state, states] = await Promise.all([get("models"), get("overview"), get("models/states")]);
      const loads = new Map(states.map((each) => [each.name, each]));
      for (const model of listed) {
        if (!cards.has(model.name)) cards.set(model.name, modelCard(model));
        cards.get(model.name).show(model, state, loads.get(model.name));
      }
      const [model, control] = wanted;
      wanted = [];
      setTimeout(() => cards.get(model)?.focus(control));
      const unchecked = states.filter(({ name }) => !listed.some((each) => each.name === name));
      const shown = [...unchecked.map(uncheckedCard), ...listed.map(({ name }) => cards.get(name).node)];
      return shown.length ? shown : card(null, null, noWorkers());
    }, 3),
  ];
}

/** A model that was added has controls only once it has been downloaded and checked. */
const uncheckedCard = (load) =>
  h(
    "section.card",
    { "data-key": `unchecked ${load.name}` },
    h("header", h("div", h("h2", load.name), loadNote(load)), h("div.actions", loadBadge(load), removeButton(load))),
  );

function modelCard({ name, abilities }) {
  const generates = abilities.task === "generate";
  const [controls, prices] = [new Fields(controlFields(generates)), new Fields(priceFields())];
  const [header, estimates] = [h("header"), h("div.estimates")];

  const saver = (fields, send) => async () => {
    try {
      toast(await fields.save(send));
    } finally {
      refresh();
    }
  };
  const sendControls = (edits) => admin("PATCH", modelPath(name, "controls"), edits);

  async function sendPrices(edits) {
    const cleared = ["input", "cached_input", "output"].every((price) => edits[price] === null);
    return (await (cleared ? admin("DELETE", modelPath(name, "prices")) : admin("PATCH", modelPath(name, "prices"), edits))) ?? NO_PRICES;
  }

  function show(model, { queues, replicas }, load) {
    const about = [`Context of ${count(model.context_length)} tokens`, ...model.aliases.map((alias) => `also ${alias}`)].join(" · ");
    const [{ paused }, hold] = [model.controls, queues.find((queue) => queue.model === name)?.hold];
    update(
      header,
      h("div", h("h2", name), h("small", about), load && loadNote(load), hold && [h("small", hold.message), holdTimes(hold)]),
      h("div.actions", load && loadBadge(load, hold), hold ? holdBadge(hold) : paused && badge("paused", "held"), pauseButton(name, paused), load && removeButton(load)),
    );
    update(estimates, generates && targetEstimates(name, replicas));
    controls.show(model.controls);
    prices.show(model.prices ?? NO_PRICES);
  }

  const node = h(
    "section.card",
    { "data-key": name },
    header,
    h(
      "div.halves",
      form(saver(controls, sendControls), [h("h3", "Scheduler"), h("div.controls", controls.node, estimates)], h("button", "Save controls")),
      form(saver(prices, sendPrices), [h("h3", "Prices, from now on"), prices.node], h("button", "Save prices")),
    ),
  );
  return { node, show, focus: (control) => controls.focus(control) };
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
  return [h("h3", "What a token target would buy"), h("small", about), table(columns.filter(Boolean), rows, null)];
}
