import { admin, get } from "../api.js";
import { h } from "../dom.js";
import { compact, count, when } from "../format.js";
import { action, badge, bar, card, check, dangerous, dialog, field, heading, numberInput, numberOf, showSecret, table } from "../parts.js";

// [name, label, how the list says it]
const LIMITS = [
  ["requests_per_minute", "Requests per minute", "requests/min"],
  ["tokens_per_minute", "Tokens per minute", "tokens/min"],
  ["token_budget", "Token budget", null],
  ["max_queued_items", "Cap on queued items", "queued at most"],
];

const COLUMNS = [
  ["Account", (key) => h("b", key.account)],
  ["Key", (key) => [key.admin ? "Admin key" : key.name, h("small", h("code", key.id), key.hint && ` ends in ${key.hint}`)]],
  ["State", state],
  ["Rules", rules],
  ["Tokens used", used, "number"],
  ["", buttons, "buttons"],
];

export const keys = (view) => [
  heading("Accounts and keys", "Keys of one account share its batches and its prefix cache.", action("Create key", create, "primary")),
  view.live(async () => card(null, null, table(COLUMNS, await get("keys"))), 5),
];

function state({ revoked_at: revoked, expires_at: expires, token_budget: budget, tokens_used: tokens }) {
  if (revoked) return [badge("revoked", "idle"), h("small", when(revoked))];
  if (expires && expires * 1000 < Date.now()) return [badge("expired", "idle"), h("small", when(expires))];
  const spent = budget !== null && tokens >= budget;
  return [spent ? badge("budget spent", "held") : badge("active", "working"), expires && h("small", "expires ", when(expires))];
}

function rules(key) {
  const limits = LIMITS.map(([name, , unit]) => unit && key[name] !== null && `${compact(key[name])} ${unit}`);
  const all = [key.tier && "always flex", ...limits, ...(key.models ?? []).map((model) => model.split("/").at(-1))].filter(Boolean);
  return all.length ? h("div.chips", all.map((rule) => h("span", rule))) : h("span.muted", "none");
}

function used({ tokens_used: tokens, token_budget: budget }) {
  if (budget === null) return count(tokens);
  return [`${count(tokens)} of ${compact(budget)}`, bar([budget ? tokens / budget : 1, tokens < budget ? "sync" : "others"])];
}

function buttons(key) {
  if (key.admin || key.revoked_at) return null;
  const revoke = () => admin("POST", `keys/${key.id}/revoke`).then(() => "The key is revoked.");
  async function edit() {
    const save = (data) => admin("PATCH", `keys/${key.id}`, readRules(data)).then(() => "The key is changed.");
    return dialog(`Edit a key of ${key.account}`, await ruleFields(key), { confirm: "Save", save });
  }
  return [action("Edit", edit), dangerous("Revoke", `Revoke ${key.name || key.id}, of ${key.account}?`, "It stops working for good. Its batches still run.", revoke)];
}

async function create() {
  const accounts = h("datalist", { id: "accounts" }, (await get("accounts")).map(({ name }) => h("option", { value: name })));
  const account = field("Account", h("input", { name: "account", list: "accounts", required: true }), "A new name makes a new account.");
  const save = (data) => admin("POST", "keys", { account: data.get("account").trim(), ...readRules(data) });
  const made = await dialog("Create a key", [account, accounts, await ruleFields({})], { confirm: "Create", save });
  if (made) showSecret("The new key", made.secret);
}

async function ruleFields(key) {
  const expires = key.expires_at && new Date(key.expires_at * 1000);
  const local = expires && new Date(expires - 60_000 * expires.getTimezoneOffset()).toISOString().slice(0, 16);
  const model = ({ name }) => check(name, { name: "models", value: name, checked: key.models?.includes(name) });
  return [
    h(
      "div.fields",
      field("Name", h("input", { name: "name", value: key.name })),
      field("Expires", h("input", { name: "expires_at", type: "datetime-local", value: local })),
      LIMITS.map(([name, label]) => field(label, numberInput(name, key[name], { step: 1, placeholder: "No limit" }))),
    ),
    h("fieldset", h("legend", "Allowed models; with none ticked, all"), (await get("models")).map(model)),
    h("fieldset", h("legend", "Tier"), check("Run every request as flex: at queued priority and price", { name: "flex", checked: key.tier === "flex" })),
  ];
}

const readRules = (data) => ({
  name: data.get("name"),
  expires_at: data.get("expires_at") ? new Date(data.get("expires_at")) / 1000 : null,
  models: data.has("models") ? data.getAll("models") : null,
  tier: data.has("flex") ? "flex" : null,
  ...Object.fromEntries(LIMITS.map(([name]) => [name, numberOf(data.get(name))])),
});
