// Figures as people read them. What was not measured is null, and reads "unknown".

import { h } from "./dom.js";

export const unknown = () => h("span.unknown", "unknown");
const known = (format) => (value) => (value === null || value === undefined ? unknown() : format(value));
const digits = (value, most) => value.toLocaleString("en-US", { maximumFractionDigits: most });

export const count = known((value) => digits(value, 0));
export const exact = (value) => value.toLocaleString("en-US", { maximumSignificantDigits: 16 });
export const countOf = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = known((share) => (share > 0 && share < 0.005 ? "<1%" : `${digits(100 * share, 0)}%`));
export const gigabytes = known((bytes) => `${digits(bytes / 2 ** 30, 1)} GB`);
export const milliseconds = known((ms) => (ms < 1000 ? `${digits(ms, ms < 100 ? 1 : 0)} ms` : `${digits(ms / 1000, 2)} s`));
export const dollars = known((value) => {
  const precision = value && value < 0.1 ? { maximumSignificantDigits: 3 } : {};
  return value.toLocaleString("en-US", { style: "currency", currency: "USD", ...precision });
});

export const duration = known((seconds) => {
  if (seconds < 90) return `${digits(Math.max(seconds, 0), 0)} s`;
  if (seconds < 90 * 60) return `${digits(seconds / 60, 0)} min`;
  return seconds < 48 * 3600 ? `${digits(seconds / 3600, 1)} h` : `${digits(seconds / 86400, 0)} days`;
});

export const clock = (at, options) => new Date(at * 1000).toLocaleTimeString([], { timeStyle: "short", ...options });

export const dateTime = (at) => new Date(at * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

export const when = known((at) => {
  const ago = Date.now() / 1000 - at;
  const text = Math.abs(ago) < 2 ? "now" : ago < 0 ? `in ${duration(-ago)}` : `${duration(ago)} ago`;
  return h("time", { title: dateTime(at) }, text);
});

/** The pages name a batch by the first eight digits of its id. */
export const shortIds = (text) => text.replace(/\b([0-9a-f]{8})(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b/g, "$1");

export const shortModel = (name) => h("span.model", { title: name }, name.split("/").at(-1));
