// Form fields. A form sends only what the operator edited, and words the server's answer in its own labels and units.

import { Refusal } from "./api.js";
import { h } from "./dom.js";
import { dateTime, exact } from "./format.js";
import { check, dialog, field } from "./parts.js";

// A field has the API's `name` for its value, a `label` and a `node`. It can `show` a value, `read` it back, and `say`
// it in a sentence. `scale` turns the API's unit into the form's. `expects` replaces the API's account of a valid value.

const scaled = (value, by) => Number((value * by).toPrecision(15));
const quoted = (text) => `“${text}”`;

function inputField(name, label, hint, input, { toText = String, fromText = String, empty = null, ...rest }) {
  input.name = name;
  return {
    name,
    label,
    node: field(label, input, hint),
    show(value) {
      const text = value === null ? "" : toText(value);
      if (input.value !== text) input.value = text;
    },
    read: () => (input.value === "" ? empty : fromText(input.value)),
    say: quoted,
    ...rest,
  };
}

export const textField = (name, label, hint, { empty = "", expects, ...attributes } = {}) =>
  inputField(name, label, hint, h("input", attributes), { fromText: (text) => text.trim(), empty, expects });

export const textArea = (name, label) => inputField(name, label, null, h("textarea", { rows: 4 }), { empty: "" });

export const selectField = (name, label, select) => ({ ...inputField(name, label, null, select, {}), show() {} });

export function numberField(name, label, hint, { scale = 1, ...attributes } = {}) {
  const [toForm, toApi] = [scale, 1 / scale].map((by) => (value) => (scale === 1 ? value : scaled(value, by)));
  return inputField(name, label, hint, h("input", { type: "number", step: "any", ...attributes }), {
    toText: (value) => String(toForm(value)),
    fromText: (text) => toApi(Number(text)),
    say: (value) => exact(toForm(value)),
    scale,
  });
}

export const percentField = (name, label, hint) => numberField(name, `${label}, %`, hint, { scale: 100 });

/** Seconds since 1970 in the API, and the browser's local time in the form. */
export const timeField = (name, label, hint) =>
  inputField(name, label, hint, h("input", { type: "datetime-local" }), {
    toText: (at) => new Date(1000 * at - 60_000 * new Date(1000 * at).getTimezoneOffset()).toISOString().slice(0, 16),
    fromText: (text) => new Date(text) / 1000,
    say: dateTime,
    expects: "a date between 1970 and 6000",
  });

/** A list in the API, and null if nothing is ticked. Each option is [value, text]. */
export function checksField(name, label, options, { hint, expects, fromTicked = (list) => list } = {}) {
  const node = h("fieldset", h("legend", label), options.map(([value, text]) => check(text, { name, value })), hint && h("small", hint));
  const boxes = [...node.querySelectorAll("input")];
  return {
    name,
    label,
    node,
    expects,
    show: (value) => boxes.forEach((box) => (box.checked = [value].flat().includes(box.value))),
    read() {
      const ticked = boxes.filter((box) => box.checked).map((box) => box.value);
      return ticked.length ? fromTicked(ticked) : null;
    },
    say: (value) => [value].flat().join(", "),
  };
}

const NOTHING_EDITED = "Nothing was edited, so nothing was saved.";

export class Fields {
  #fields;
  #edited = new Set();

  constructor(fields, values = {}) {
    this.#fields = fields;
    this.node = h("div.fields", fields.map((each) => each.node));
    // Typing a field's old value is an edit too: the server's value may have changed since it was shown.
    for (const each of fields) each.node.addEventListener("input", () => this.#mark(each, true));
    this.show(values);
  }

  #mark(each, edited) {
    this.#edited[edited ? "add" : "delete"](each);
    each.node.classList.toggle("edited", edited);
  }

  /** Shows the server's values in the fields that have not been edited. */
  show(values) {
    for (const each of this.#fields) if (!this.#edited.has(each)) each.show(values[each.name] ?? null);
  }

  focus(name) {
    const { node } = this.#fields.find((each) => each.name === name) ?? {};
    node?.querySelector("input, select, textarea")?.focus();
  }

  get values() {
    return valuesOf(this.#fields);
  }

  /** Calls `send(values)` with every field, for something that is new. */
  create(send) {
    return send(this.values).catch((error) => Promise.reject(this.reworded(error)));
  }

  /** Calls `send(edits)`, which resolves to the stored values. Returns a sentence that says what they now are. */
  async save(send) {
    const edited = this.#fields.filter((each) => this.#edited.has(each));
    if (!edited.length) return NOTHING_EDITED;
    const edits = valuesOf(edited);
    const stored = await send(edits).catch((error) => Promise.reject(this.reworded(error)));
    for (const each of edited) if (String(each.read()) === String(edits[each.name])) this.#mark(each, false);
    this.show(stored);
    const said = edited.map(({ name, label, say }) => `${quoted(label)} is ${(stored[name] ?? "") === "" ? "empty" : say(stored[name])}`);
    return `Saved: ${said.join("; ")}.`;
  }

  /** The API's errors begin with the name of the field at fault, in backticks, and give numbers in the API's units. */
  reworded(error) {
    const named = (name) => this.#fields.find((each) => each.name === name);
    const subject = error instanceof Refusal && named(error.message.match(/^`(\w+)/)?.[1]);
    if (!subject) return error;
    this.focus(subject.name);
    const inUnits = (number) => exact(scaled(Number(number.replaceAll(",", "")), subject.scale));
    const message = subject.expects
      ? `${quoted(subject.label)} must be ${subject.expects}.`
      : error.message
          .replace(/\d(?:[\d,]*\d)?(?:\.\d+)?(?:e[+-]?\d+)?/g, (number) => (subject.scale > 1 ? inUnits(number) : number))
          .replace(/`(\w+)`/g, (code, name) => (named(name) ? quoted(named(name).label) : code))
          .replace("is missing; send", "is empty; enter")
          .replace("it is the string", "it is")
          .replace(/\bnull\b/g, "empty");
    return new Refusal(message, error.status);
  }
}

const valuesOf = (fields) => Object.fromEntries(fields.map((each) => [each.name, each.read()]));

/** Resolves to a sentence about what was saved, or to nothing if the dialog is dismissed. */
export function editDialog(title, list, values, send) {
  const fields = new Fields(list, values);
  return dialog(title, fields.node, { confirm: "Save", save: () => fields.save(send) });
}

/** Resolves to what `send` made, or to nothing if the dialog is dismissed. */
export function createDialog(title, confirm, list, values, send) {
  const fields = new Fields(list, values);
  return dialog(title, fields.node, { confirm, save: () => fields.create(send) });
}
