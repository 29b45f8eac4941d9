// What a page renders with: its filters, its place in a list, and regions that refresh themselves.

import { NoAnswer, search } from "./api.js";
import { h, update } from "./dom.js";
import { clock } from "./format.js";

/** A region that has waited this long for its data is marked as out of date. */
const LATE_MS = 5000;

/** A view's filters and page live in the URL, so that a link, a reload or Back shows the same thing. */
export class View {
  #loads = new Set();
  #troubles = new Map();

  /** `signal` aborts when the operator leaves the page. */
  constructor(signal) {
    const [path, query] = location.hash.slice(2).split("?");
    const [name, id] = path.split("/");
    Object.assign(this, { signal, path, name, id: id && encodeURIComponent(id) });
    this.query = Object.fromEntries(new URLSearchParams(query));
    addEventListener("refresh", () => this.load(), { signal });
    document.addEventListener("visibilitychange", () => document.hidden || this.load(), { signal });
    this.report(this, null);
  }

  /** Changes filters, which takes a list back to its first page. */
  choose(changes) {
    this.#go("replaceState", { ...changes, pages: "" });
  }

  /** Returns a query parameter that is meant for one visit, and takes it out of the URL. */
  take(name) {
    const value = this.query[name];
    delete this.query[name];
    if (value) history.replaceState(null, "", this.#url);
    return value;
  }

  /** The cursor of each page that led to this one, and lastly its own. The first page has none. */
  get cursors() {
    return this.query.pages?.split(",").filter(Boolean) ?? [];
  }

  turnTo(cursors) {
    this.#go("pushState", { pages: cursors.join() });
  }

  get #url() {
    return `#/${this.path}?${search(this.query)}`;
  }

  #go(how, changes) {
    const before = this.#url;
    Object.assign(this.query, changes);
    if (this.#url !== before) history[how](null, "", this.#url);
    this.load();
  }

  load() {
    return Promise.all([...this.#loads].map((load) => load()));
  }

  /** Shows or clears the error of `source` above the page. One region's success does not hide another's error. */
  report(source, error, loadedAt) {
    if (this.signal.aborted) return;
    const age = loadedAt ? ` This page is out of date: it shows the state at ${clock(loadedAt, { timeStyle: "medium" })}.` : "";
    const retried = error instanceof NoAnswer ? " Trying again." : "";
    if (error) this.#troubles.set(source, `${error.message}${age}${retried}`);
    else this.#troubles.delete(source);
    const notice = document.querySelector("#trouble");
    notice.hidden = !this.#troubles.size;
    update(notice, [...this.#troubles.values()][0]);
  }

  /** An element that shows what `render` resolves to, and again every `everyS` seconds while the tab is in view. */
  live(render, everyS = 2) {
    const region = h("div.live");
    let [latest, timer, lateTimer, loadedAt] = [0, null, null, null];
    const mark = (error) => {
      this.report(region, error, loadedAt);
      region.classList.toggle("stale", Boolean(error));
    };
    const load = async () => {
      const turn = ++latest;
      clearTimeout(timer);
      if (this.signal.aborted) return;
      lateTimer ??= setTimeout(() => mark(new NoAnswer("The server does not answer.")), LATE_MS);
      const outcome = await render().catch((error) => error);
      if (turn !== latest || this.signal.aborted) return;
      clearTimeout(lateTimer);
      lateTimer = null;
      const failed = outcome instanceof Error;
      mark(failed && outcome);
      if (!failed) {
        loadedAt = Date.now() / 1000;
        update(region, outcome);
      }
      timer = setTimeout(() => document.hidden || load(), 1000 * (failed ? Math.min(everyS, 2) : everyS));
    };
    this.#loads.add(load);
    return region;
  }
}
