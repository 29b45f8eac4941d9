import { admin, get } from "../api.js";
import { h } from "../dom.js";
import { milliseconds, when } from "../format.js";
import { checksField, createDialog, selectField, textField } from "../forms.js";
import { action, badge, card, check, dangerous, dialog, empty, heading, pager, select, showSecret, table, tabs } from "../parts.js";
import { batchLink } from "./batches.js";

const PAGE = 25;
const BATCH_EVENTS = ["queued", "succeeded", "failed"].map((ending) => `cf.workersAi.model.batch.${ending}`);
const EVENTS = [...BATCH_EVENTS, "slackwater.budget.warning", "slackwater.budget.exhausted"];
const STATES = [["", "All"], ["retrying", "Retrying"], ["failed", "Given up"], ["delivered", "Delivered"]];
const shortEvent = (type) => type.replace(/^(cf\..*|slackwater(\.webhook)?)\./, "").replace(/^budget\./, "budget ");

const ENDPOINT_COLUMNS = [
  ["Name", (endpoint) => [h("b", endpoint.name), h("small", h("code", endpoint.id))], "name"],
  ["Account", (endpoint) => endpoint.account, "name"],
  ["URL", (endpoint) => h("code", endpoint.url), "name"],
  ["Events", (endpoint) => endpoint.event_types.map(shortEvent).join(", ")],
  ["", endpointButtons, "buttons"],
];

const DELIVERY_COLUMNS = [
  ["Event", (each) => [h("b", shortEvent(each.event)), h("small", when(each.created_at))]],
  ["Batch", (each) => !each.event.startsWith("slackwater.") && batchLink(each.batch)],
  ["Receiver", (each) => [h("code", each.url), h("small", each.account)], "name"],
  ["State", state],
  ["Last answer", (each) => each.last_outcome, "name"],
  ["", deliveryButtons, "buttons"],
];

export const webhooks = (view) => [
  heading("Webhooks", "Where events go, and what became of each.", action("Add endpoint", addEndpoint, "primary")),
  view.live(async () => {
    const { state = "", batch } = view.query;
    const [endpoints, deliveries] = await Promise.all([
      get("webhooks/endpoints"),
      get("webhooks/deliveries", { state, batch, before: view.cursors.at(-1), limit: PAGE + 1 }),
    ]);
    const none = empty("No endpoints", "An endpoint hears of all its account's batches. A submit can also name its own webhook_url.");
    const next = deliveries.length > PAGE ? deliveries[PAGE - 1].id : null;
    return [
      card("Endpoints", null, table(ENDPOINT_COLUMNS, endpoints, none)),
      card(
        batch ? ["Deliveries of ", batchLink(batch)] : "Deliveries",
        tabs(STATES, state, (chosen) => view.choose({ state: chosen })),
        table(DELIVERY_COLUMNS, deliveries.slice(0, PAGE), empty("No deliveries")),
        pager(view, next),
      ),
    ];
  }),
];

function state({ state, due_at: due, last_outcome: last }) {
  if (state === "delivered") return badge("delivered", "working");
  if (state === "failed") return badge("given up", "broken");
  if (state !== "waiting") return badge("sending", "active");
  return last ? [badge("retrying", "held"), h("small", "next ", when(due))] : badge("waiting", "idle");
}

function deliveryButtons({ id, webhook_id: webhookId, attempts, event, url }) {
  const attempt = ({ at, outcome, seconds, body }, index) =>
    h(
      "li",
      h("div.split", h("b", `${index + 1}. ${outcome ?? "No answer is on record"}`), h("span.muted", when(at), seconds !== null && ` · ${milliseconds(1000 * seconds)}`)),
      body && h("pre.text", body),
    );
  const which = h("p", `The ${shortEvent(event)} event ${webhookId} goes to ${url} now.`);
  const save = () => admin("POST", `webhooks/deliveries/${id}/redeliver`).then(() => "The event is queued to be sent again.");
  const show = () => dialog("Attempts", [h("code", webhookId), attempts.length ? h("ul.rows", attempts.map(attempt)) : empty("None yet")]);
  return [
    action(`Attempts (${attempts.length})`, show, "plain", "attempts"),
    action("Redeliver", () => dialog("Send this event again?", which, { confirm: "Redeliver", save })),
  ];
}

function endpointButtons({ id, name, account }) {
  const path = `webhooks/endpoints/${id}`;
  async function rotate() {
    const keep = check("Also sign with the old secret for 24 hours", { name: "keep_old", checked: true });
    const save = (data) => admin("POST", `${path}/rotate`, { keep_old: data.has("keep_old") });
    const rotated = await dialog(`Rotate the secret of ${name}, of ${account}?`, keep, { confirm: "Rotate", save });
    if (rotated) showSecret("The new signing secret", rotated.signing_secret);
  }
  const remove = () => admin("DELETE", path).then(() => `The endpoint ${name} is deleted.`);
  return [
    action("Send a test", () => admin("POST", `${path}/test`).then(() => "A test event is queued. Deliveries shows what becomes of it.")),
    action("Rotate secret", rotate),
    dangerous("Delete", `Delete the endpoint ${name}, of ${account}?`, "Its undelivered events are given up.", remove),
  ];
}

async function addEndpoint() {
  const fields = [
    textField("name", "Name", null, { required: true }),
    selectField("account", "Account", select({}, (await get("accounts")).map((account) => account.name))),
    textField("url", "URL", null, { type: "url", required: true, placeholder: "https://", class: "whole" }),
    checksField("event_types", "Events", EVENTS.map((type) => [type, shortEvent(type)]), {
      hint: "The budget events come at 80% and 100% of the account's monthly budget.",
      expects: "one or more of those listed",
    }),
  ];
  const save = (endpoint) => admin("POST", "webhooks/endpoints", endpoint);
  const made = await createDialog("Add an endpoint", "Add", fields, { event_types: BATCH_EVENTS }, save);
  if (made) showSecret("The signing secret", made.signing_secret);
}
