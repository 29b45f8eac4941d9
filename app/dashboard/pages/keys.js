// Accounts with their weights and monthly budgets, and keys with their limits.

import { admin, get } from "../api.js";
import { h } from "../dom.js";
import { count, dollars, exact, when } from "../format.js";
import { checksField, createDialog, editDialog, numberField, textField, timeField } from "../forms.js";
import { action, badge, bar, card, dangerous, heading, perform, showSecret, table } from "../parts.js";

// [name, label, how the list says it]
const LIMITS = [
  ["requests_per_minute", "Requests per minute", "requests/min"],
  ["tokens_per_minute", "Tokens per minute", "tokens/min"],
  ["token_budget", "Token budget", null],
  ["max_queued_items", "Cap on queued items", "queued at most"],
];

const ACCOUNT_COLUMNS = [
  ["Account", (account) => h("b", account.name), "name"],
  ["Weight", (account) => exact(account.weight), "number"],
  ["Spent this month", spent, "number"],
  ["", (account) => action("Edit account", () => editAccount(account)), "buttons"],
];

const KEY_COLUMNS = [
  ["Account", (key) => h("b", key.account), "name"],
  ["Key", (key) => [key.admin ? "Admin key" : key.name, h("small", h("code", key.id), key.hint && ` ends in ${key.hint}`)], "name"],
  ["State", state],
  ["Rules", rules, "name"],
  ["Tokens used", used, "number"],
  ["", buttons, "buttons"],
];

export function keys(view) {
  // Another page can link to a dialog: `budget` is a key whose work a budget holds, and `account` is an account's name.
  let wanted = [view.take("budget"), view.take("account")];
  return [
    heading("Accounts and keys", "Keys of one account share its batches and its prefix cache.", action("Create key", create, "primary")),
    view.live(async () => {
      const [accounts, keys] = await Promise.all([get("accounts"), get("keys")]);
      const key = keys.find(({ id }) => id === wanted[0]);
      const account = accounts.find(({ name }) => name === (key?.account ?? wanted[1]));
      wanted = [];
      if (account && !view.signal.aborted) perform(() => (key && isSpent(key) ? editKey(key) : editAccount(account)));
      return [card("Keys", null, table(KEY_COLUMNS, keys)), card("Accounts", null, table(ACCOUNT_COLUMNS, accounts))];
    }, 5),
  ];
}

const meter = (share) => bar([share, share >= 1 ? "failed" : share >= 0.8 ? "others" : "sync"]);

function spent({ spent_this_month: spent, monthly_budget: budget }) {
  return budget === null ? dollars(spent) : [`${dollars(spent)} of ${dollars(budget)}`, meter(budget ? spent / budget : 1)];
}

function editAccount(account) {
  const fields = [
    numberField("weight", "Weight", "When accounts compete, each gets queue time in proportion to this."),
    numberField("monthly_budget", "Monthly budget, $", "For a calendar month in UTC. Past it, queued work waits and live requests are refused.", { placeholder: "No limit" }),
  ];
  const send = (edits) => admin("PATCH", `accounts/${encodeURIComponent(account.name)}`, edits);
  return editDialog(`Edit the account ${account.name}`, fields, account, send);
}

const isSpent = (key) => key.token_budget !== null && key.tokens_used >= key.token_budget;

function state(key) {
  const { revoked_at: revoked, expires_at: expires } = key;
  if (revoked) return [badge("revoked", "idle"), h("small", when(revoked))];
  if (expires && expires * 1000 < Date.now()) return [badge("expired", "idle"), h("small", when(expires))];
  return [isSpent(key) ? badge("budget spent", "held") : badge("active", "working"), expires && h("small", "expires ", when(expires))];
}

function rules(key) {
  const limits = LIMITS.map(([name, , unit]) => unit && key[name] !== null && `${count(key[name])} ${unit}`);
  const all = [key.tier && "always flex", ...limits, ...(key.models ?? []).map((model) => model.split("/").at(-1))].filter(Boolean);
  return all.length ? h("div.chips", all.map((rule) => h("span", rule))) : h("span.muted", "none");
}

function used({ tokens_used: tokens, token_budget: budget }) {
  return budget === null ? count(tokens) : [`${count(tokens)} of ${count(budget)}`, meter(budget ? tokens / budget : 1)];
}

function buttons(key) {
  if (key.admin) return null;
  // A revoked key's batches still run, and its budget still binds them.
  if (key.revoked_at) return isSpent(key) && action("Edit", () => editKey(key));
  const revoke = () => admin("POST", `keys/${key.id}/revoke`).then(() => "The key is revoked.");
  return [
    action("Edit", () => editKey(key)),
    dangerous("Revoke", `Revoke ${key.name || key.id}, of ${key.account}?`, "It stops working for good. Its batches still run.", revoke),
  ];
}

async function editKey({ id }) {
  const [keys, models] = await Promise.all([get("keys"), get("models")]);
  const key = keys.find((each) => each.id === id);
  return editDialog(`Edit a key of ${key.account}`, ruleFields(models, key), key, (edits) => admin("PATCH", `keys/${id}`, edits));
}

async function create() {
  const [accounts, models] = await Promise.all([get("accounts"), get("models")]);
  const account = textField("account", "Account", "A new name makes a new account.", { list: "accounts", required: true, class: "whole" });
  account.node.append(h("datalist", { id: "accounts" }, accounts.map(({ name }) => h("option", { value: name }))));
  const made = await createDialog("Create a key", "Create", [account, ...ruleFields(models, {})], {}, (key) => admin("POST", "keys", key));
  if (made) showSecret("The new key", made.secret);
}

function ruleFields(models, key) {
  const names = new Set([...models.map(({ name }) => name), ...(key.models ?? [])]);
  return [
    textField("name", "Name"),
    timeField("expires_at", "Expires"),
    ...LIMITS.map(([name, label]) => numberField(name, label, null, { step: 1, placeholder: "No limit" })),
    checksField("models", "Allowed models", [...names].map((name) => [name, name]), { hint: "With none ticked, all are allowed." }),
    checksField("tier", "Tier", [["flex", "Run every request as flex: at queued priority and price"]], { fromTicked: ([tier]) => tier }),
  ];
}
