import { admin, get } from "../api.js";
import { h } from "../dom.js";
import { milliseconds, when } from "../format.js";
import { action, badge, card, check, dangerous, dialog, empty, field, heading, pager, select, showSecret, table, tabs } from "../parts.js";
import { batchLink } from "./batches.js";

const PAGE = 25;
const EVENTS = ["queued", "succeeded", "failed"].map((ending) => `cf.workersAi.model.batch.${ending}`);
const STATES = [["", "All"], ["retrying", "Retrying"], ["failed", "Given up"], ["delivered", "Delivered"]];
const shortEvent = (type) => type.replace(/^(cf|slackwater)\..*\./, "");

const ENDPOINT_COLUMNS = [
  ["Name", (endpoint) => h("b", endpoint.name)],
  ["Account", (endpoint) => endpoint.account],
  ["URL", (endpoint) => h("code", endpoint.url)],
  ["Events", (endpoint) => endpoint.event_types.map(shortEvent).join(", ")],
  ["", endpointButtons, "buttons"],
];

const DELIVERY_COLUMNS = [
  ["Event", (each) => [h("b", shortEvent(each.event)), h("small", when(each.created_at))]],
  ["Batch", (each) => EVENTS.includes(each.event) && batchLink(each.batch)],
  ["Receiver", (each) => [h("code", each.url), h("small", each.account)]],
  ["State", state],
  ["Last answer", (each) => each.last_outcome],
  ["", deliveryButtons, "buttons"],
];

export const webhooks = (view) => [
  heading("Webhooks", "Where events go, and what became of each.", action("Add endpoint", addEndpoint, "primary")),
  view.live(async () => {
    const { state = "", batch, before } = view.query;
    const [endpoints, deliveries] = await Promise.all([
      get("webhooks/endpoints"),
      get("webhooks/deliveries", { state, batch, before, limit: PAGE + 1 }),
    ]);
    const none = empty("No endpoints", "An endpoint hears of all its account's batches. A submit can also name its own webhook_url.");
    const next = deliveries.length > PAGE && (() => view.choose({ before: deliveries[PAGE - 1].id }));
    return [
      card("Endpoints", null, table(ENDPOINT_COLUMNS, endpoints, none)),
      card(
        batch ? ["Deliveries of ", batchLink(batch)] : "Deliveries",
        tabs(STATES, state, (chosen) => view.choose({ state: chosen, before: "" })),
        table(DELIVERY_COLUMNS, deliveries.slice(0, PAGE), empty("No deliveries")),
        pager(before ? () => view.choose({ before: "" }) : null, next),
      ),
    ];
  }),
];

function state({ state, due_at: due, last_outcome: last }) {
  if (state === "delivered") return badge("delivered", "working");
  if (state === "failed") return badge("given up", "broken");
  return state === "waiting" && last ? [badge("retrying", "held"), h("small", "next ", when(due))] : badge("sending", "active");
}

function deliveryButtons({ id, webhook_id: webhookId, attempts, event, url }) {
  const attempt = ({ at, outcome, seconds, body }, index) =>
    h(
      "li",
      h("div.split", h("b", `${index + 1}. ${outcome ?? "No answer is on record"}`), h("span.muted", when(at), seconds !== null && ` · ${milliseconds(1000 * seconds)}`)),
      body && h("pre.text", body),
    );
  const which = h("p", `The ${shortEvent(event)} event ${webhookId} goes to ${url} now.`);
  const save = () => admin("POST", `webhooks/deliveries/${id}/redeliver`).then(() => "It is being sent again.");
  const show = () => dialog("Attempts", [h("code", webhookId), attempts.length ? h("ul.rows", attempts.map(attempt)) : empty("None yet")]);
  return [
    action(`Attempts (${attempts.length})`, show),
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
  return [
    action("Send a test", () => admin("POST", `${path}/test`).then(() => "A test event is on its way.")),
    action("Rotate secret", rotate),
    dangerous("Delete", `Delete the endpoint ${name}, of ${account}?`, "Its undelivered events are given up.", () => admin("DELETE", path)),
  ];
}

async function addEndpoint() {
  const fields = [
    field("Name", h("input", { name: "name", required: true })),
    field("URL", h("input", { name: "url", type: "url", required: true, placeholder: "https://" })),
    field("Account", select({ name: "account" }, (await get("accounts")).map((account) => account.name))),
    h("fieldset", h("legend", "When a batch has"), EVENTS.map((value) => check(shortEvent(value), { name: "event_types", value, checked: true }))),
  ];
  const save = (data) => admin("POST", "webhooks/endpoints", { ...Object.fromEntries(data), event_types: data.getAll("event_types") });
  const made = await dialog("Add an endpoint", fields, { confirm: "Add", save });
  if (made) showSecret("The signing secret", made.signing_secret);
}
