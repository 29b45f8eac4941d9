// The UI components that pages are made of.

import { h } from "./dom.js";

export const heading = (title, about, ...actions) =>
  h("header.page", h("div", h("h1", title), about && h("p", about)), h("div.actions", actions));

export const card = (title, actions, ...body) =>
  h("section.card", { "data-key": typeof title === "string" && title }, title && h("header", h("h2", title), h("div.actions", actions)), body);

export const empty = (title, hint) => h("div.empty", h("strong", title), hint && h("p", hint));
export const badge = (text, tone) => h(`span.badge.${tone}`, text);
export const stat = (label, value, note) => h("div.stat", h("dt", label), h("dd", value), note && h("dd.note", note));

/** Each part is [share, class]. */
export const bar = (...parts) =>
  h("div.bar", parts.map(([share, kind]) => h(`span.${kind}`, { style: { width: `${100 * Math.min(share, 1)}%` } })));

/**
 * Each column is [title, cell(row), class]. On a narrow screen, each row becomes a list of titled cells. With `open`,
 * a click anywhere in a row calls `open(row)`, unless it is on a link or a button, or selects text.
 */
export function table(columns, rows, whenEmpty, open) {
  if (!rows.length) return whenEmpty;
  const head = columns.map(([title, , kind]) => h("th", { class: kind }, title));
  const cells = (row) =>
    columns.map(([title, cell, kind]) => h("td", { class: kind, "data-title": title }, h("div", cell(row))));
  const opener = (row) => (event) => {
    if (!event.target.closest("a, button") && getSelection().isCollapsed) open(row);
  };
  const line = (row) => h("tr", { "data-key": row.id ?? row.index, class: open && "opens", onclick: open && opener(row) }, cells(row));
  return h("div.scroll", h("table", h("thead", h("tr", head)), h("tbody", rows.map(line))));
}

/** Each option is [value, text], or one string for both. */
export function select(attributes, options, chosen) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  return h("select", attributes, pairs.map(([value, text]) => h("option", { value, selected: value === chosen }, text)));
}

export const tabs = (options, chosen, choose) =>
  h(
    "div.tabs",
    options.map(([value, text]) =>
      h("button", { type: "button", "aria-pressed": String(value === chosen), onclick: () => choose(value) }, text),
    ),
  );

export const field = (label, input, hint) => h("label.field", h("span", label), input, hint && h("small", hint));
export const check = (label, attributes) => h("label.check", h("input", { type: "checkbox", ...attributes }), label);

/** `next` is the cursor of the page that follows, or null on the last page. */
export function pager(view, next) {
  const { cursors } = view;
  if (!cursors.length && next === null) return null;
  const button = (label, enabled, to) => h("button", { type: "button", disabled: !enabled, onclick: () => view.turnTo(to) }, label);
  return h(
    "footer.pager",
    h("span.muted", `Page ${cursors.length + 1}`),
    button("First page", cursors.length > 0, []),
    button("Previous page", cursors.length > 0, cursors.slice(0, -1)),
    button("Next page", next !== null, [...cursors, next]),
  );
}

export function toast(message, kind = "good") {
  const note = h(`p.toast.${kind}`, message);
  document.querySelector("#toasts").append(note);
  setTimeout(() => note.remove(), Math.max(kind === "good" ? 3000 : 8000, 80 * message.length));
}

/** Makes the open page reload its data. */
export const refresh = () => dispatchEvent(new Event("refresh"));

/** Runs `work`, and shows the sentence that it returns or the error that it throws. */
export async function perform(work) {
  try {
    const told = await work();
    if (told) toast(told);
  } catch (error) {
    toast(error.message, "bad");
  }
  refresh();
}

const working = new WeakSet();

/** A button that performs `work`, once at a time. A refresh never turns it into a button with another `key`. */
export function action(label, work, kind = "plain", key = label) {
  async function onclick({ currentTarget: button }) {
    if (working.has(button)) return;
    working.add(button);
    await perform(work);
    working.delete(button);
  }
  return h(`button.${kind}`, { type: "button", "data-key": key, onclick }, label);
}

/** A form that runs `save(FormData)`, and keeps what was typed if that throws. */
export function form(save, fields, buttons) {
  const error = h("p.error", { role: "alert" });
  let saving = false;
  async function onsubmit(event) {
    event.preventDefault();
    if (saving) return;
    [saving, error.textContent] = [true, ""];
    try {
      await save(new FormData(event.target));
    } catch (failure) {
      error.textContent = failure.message;
    }
    saving = false;
  }
  return h("form", { onsubmit }, fields, error, h("footer", buttons));
}

/** Resolves to what `save` returned, or to nothing if the dialog is dismissed. Without `save` it only shows. */
export function dialog(title, body, { confirm, save, kind = "primary" } = {}) {
  return new Promise((resolve) => {
    let saving;
    const buttons = [
      h("button", { type: "button", onclick: () => box.close() }, save ? "Back" : "Close"),
      save && h(`button.${kind}`, confirm),
    ];
    async function submit(data) {
      try {
        await (saving = save(data));
      } catch (error) {
        saving = undefined;
        throw error;
      }
      box.close();
    }
    const box = h("dialog", h("h2", title), form(submit, body, buttons));
    box.onclose = () => {
      box.remove();
      // A change that is on its way is made whether or not the dialog is open, so its outcome is still reported.
      resolve(saving);
    };
    document.body.append(box);
    box.showModal();
  });
}

/** An action that cannot be undone, so it asks first. */
export const dangerous = (label, question, consequence, work) =>
  action(label, () => dialog(question, [consequence].flat().map((text) => text && h("p", text)), { confirm: label, save: work, kind: "danger" }));

export function copyable(text) {
  async function copy({ currentTarget }) {
    getSelection().selectAllChildren(currentTarget.previousSibling);
    // The clipboard is offered only to HTTPS and localhost.
    const copied = navigator.clipboard?.writeText(text).then(() => true, () => false) ?? document.execCommand("copy");
    if (await copied) toast("Copied.");
    else toast("The browser refused to copy. The text is selected, so copy it with the keyboard.", "bad");
  }
  return h("div.copyable", h("pre", text), h("button", { type: "button", onclick: copy }, "Copy"));
}

export const showSecret = (title, secret) =>
  dialog(title, [h("p", "Copy it now. It will not be shown again."), copyable(secret)]);
