// Why queued work is not moving, and the button that leads to the remedy.

import { admin, modelPath, search } from "./api.js";
import { h } from "./dom.js";
import { dateTime, duration, shortIds } from "./format.js";
import { editDialog, numberField } from "./forms.js";
import { action, badge, dangerous } from "./parts.js";

const link = (label, page, query = {}) => h("a.button", { href: `#/${page}?${search(query)}` }, label);
const control = (label, model, edit) => link(label, "models", { model, edit });

export function pauseButton(model, paused) {
  async function change() {
    const controls = await admin("PATCH", modelPath(model, "controls"), { paused: !paused });
    return `Queued work for ${model} is ${controls.paused ? "paused" : "no longer paused"}.`;
  }
  return action(paused ? "Resume" : "Pause", change, paused ? "primary" : "plain", "pause");
}

function gateButton(model) {
  const change = () => admin("PATCH", modelPath(model, "controls"), { gate_close: 1 });
  const told = `The gate of ${model} is off: its queued work now competes with other programs. The Models page turns it on again.`;
  return action("Switch the gate off", () => change().then(() => told));
}

export function priorityButton(batch) {
  const hint = "Among one account's batches, a higher priority runs first.";
  const send = (edits) => admin("PATCH", `batches/${batch.id}`, edits);
  return action("Change priority", () =>
    editDialog(`The priority of batch ${batch.id.slice(0, 8)}`, [numberField("priority", "Priority", hint, { step: 1 })], batch, send),
  );
}

export function cancelButton({ id }) {
  const cancel = async () => shortIds((await admin("POST", `batches/${id}/cancel`)).message);
  return dangerous("Cancel batch", `Cancel batch ${id.slice(0, 8)}?`, "Finished items keep their results. The rest will not run.", cancel);
}

// For each cause: its name, and its buttons. These take the model, and the batch if the hold is one batch's.
const CAUSES = {
  paused: ["paused", (model) => pauseButton(model, true)],
  gate_closed: ["gate closed", (model) => [gateButton(model), control("Gate settings", model, "gate_close")]],
  no_worker: ["no worker", () => link("Workers", "workers")],
  loading: ["loading", (model) => link("Models", "models", { model })],
  live_traffic: ["live traffic", (model) => control("Raise the least share", model, "min_share")],
  outside_hours: ["outside hours", (model) => control("Change the hours", model, "hours")],
  not_due: ["not yet due", (_, batch) => batch?.hold.until && cancelButton(batch)],
  over_budget: ["over budget", (_, batch) => link("Raise the budget", "keys", { budget: batch?.key })],
  behind: ["behind other work", (_, batch) => batch && priorityButton(batch)],
};

export const holdBadge = ({ cause }) => badge(CAUSES[cause]?.[0] ?? "held", cause === "no_worker" ? "broken" : "held");
export const remedyButtons = ({ cause }, model, batch) => CAUSES[cause]?.[1](model, batch);

export const holdTimes = ({ since, until }) =>
  h("small", { title: `Since ${dateTime(since)}` }, `Held for ${duration(Date.now() / 1000 - since)}`, until && `, until ${dateTime(until)}`);

export const holdNotice = (hold, model, batch) =>
  h(
    `section.attention.${hold.cause === "no_worker" ? "broken" : "held"}`,
    { "data-key": "hold" },
    h("div.alert", h("i.dot"), h("div", h("strong", hold.message), holdTimes(hold), h("small", hold.remedy)), h("div.actions", remedyButtons(hold, model, batch))),
  );
