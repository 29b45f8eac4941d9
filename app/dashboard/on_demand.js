// Whether a model is loaded, and the buttons that add and remove one.

import { admin } from "./api.js";
import { h } from "./dom.js";
import { countOf, duration } from "./format.js";
import { createDialog, textField } from "./forms.js";
import { action, badge, dangerous } from "./parts.js";

// For each state of an on-demand model: its tone, and what it means.
const STATES = {
  loaded: ["working", "loaded"],
  loading: ["held", "loading"],
  waiting: ["held", "waiting for its turn on the device"],
  unloaded: ["idle", "not loaded; it loads when it has work"],
  downloading: ["held", "being downloaded and checked"],
  failed: ["broken", "it failed, and will be tried again"],
  no_worker: ["broken", "no device that could load it is up"],
};

export function loadNote({ on_demand, state, since, error, removed }) {
  const lasted = since && state !== "unloaded" ? ` (${duration(Math.max(Date.now() / 1000 - since, 0))})` : "";
  return [
    on_demand && h("small", `On demand: ${STATES[state][1]}${lasted}`),
    error && h("small.bad", error),
    removed && h("small", "Removed: it takes no new requests, and is shown until its last batch has ended."),
  ];
}

/** A hold of the same name has a badge of its own. */
export const loadBadge = ({ on_demand, state }, hold) => on_demand && state !== hold?.cause && badge(state.replace("_", " "), STATES[state][0]);

export function addButton() {
  const name = textField("name", "Model", "A Hugging Face name, or a folder on the workers' hosts. It loads only while it has work.", { required: true });
  async function add(body) {
    const added = await admin("POST", "models?wait_s=5", body);
    return added.state === "downloading" ? `${added.name} is being downloaded and checked.` : `Added ${added.name}.`;
  }
  return action("Add model", () => createDialog("Add an on-demand model", "Add", [name], { name: "" }, add), "primary");
}

export function removeButton({ name, on_demand, state, removed }) {
  if (removed || (!on_demand && state === "loaded")) return null;
  const fate = (of) => (of === "no_worker" ? "wait until it is served again" : "still run");
  async function remove() {
    const left = await admin("DELETE", `models/${encodeURIComponent(name)}`);
    return `Removed ${name}.${left.pending_items ? ` Its batches, with ${countOf(left.pending_items, "unfinished item")}, ${fate(left.state)}.` : ""}`;
  }
  return dangerous("Remove", `Remove ${name}?`, `It takes no new requests. Batches that were accepted ${fate(state)}.`, remove);
}
