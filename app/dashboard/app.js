// The app shell: navigation, and refreshing the open page.

import { admin, search } from "./api.js";
import { h, update } from "./dom.js";
import { actions } from "./pages/actions.js";
import { batch } from "./pages/batch.js";
import { batches } from "./pages/batches.js";
import { keys } from "./pages/keys.js";
import { models } from "./pages/models.js";
import { overview } from "./pages/overview.js";
import { playground } from "./pages/playground.js";
import { usage } from "./pages/usage.js";
import { webhooks } from "./pages/webhooks.js";
import { workers } from "./pages/workers.js";
import { switchTheme, theme } from "./theme.js";

const PAGES = {
  overview: ["Overview", overview],
  batches: ["Batches", (view) => (view.id ? batch(view) : batches(view))],
  workers: ["Workers", workers],
  models: ["Models", models],
  webhooks: ["Webhooks", webhooks],
  keys: ["Keys", keys],
  usage: ["Usage", usage],
  playground: ["Playground", playground],
  actions: ["Admin log", actions],
};
const [main, trouble] = [document.querySelector("main"), document.querySelector("#trouble")];
let leaving = new AbortController();

/** The context that a page renders with. Its filters live in the URL, so that a link or a reload shows the same thing. */
class View {
  #loads = [];

  constructor(signal) {
    const [path, query] = location.hash.slice(2).split("?");
    const [name, id] = path.split("/");
    Object.assign(this, { signal, path, id: id && encodeURIComponent(id), name: Object.hasOwn(PAGES, name) ? name : "overview" });
    this.query = Object.fromEntries(new URLSearchParams(query));
    addEventListener("refresh", () => this.load(), { signal });
    document.addEventListener("visibilitychange", () => document.hidden || this.load(), { signal });
  }

  choose(changes) {
    Object.assign(this.query, changes);
    history.replaceState(null, "", `#/${this.path}?${search(this.query)}`);
    this.load();
  }

  load() {
    return Promise.all(this.#loads.map((load) => load()));
  }

  /** An element that shows what `render` resolves to, and again every `everyS` seconds while the tab is in view. */
  live(render, everyS = 2) {
    const region = h("div.live");
    let [latest, timer] = [0, null];
    const load = async () => {
      const turn = ++latest;
      clearTimeout(timer);
      if (this.signal.aborted) return;
      const outcome = await render().catch((error) => error);
      if (turn !== latest || this.signal.aborted) return;
      showTrouble(outcome instanceof Error && outcome);
      region.classList.toggle("stale", outcome instanceof Error);
      if (!(outcome instanceof Error)) update(region, outcome);
      timer = setTimeout(() => document.hidden || load(), 1000 * everyS);
    };
    this.#loads.push(load);
    return region;
  }
}

function showTrouble(error) {
  trouble.hidden = !error;
  if (error) trouble.textContent = error instanceof TypeError ? "The server cannot be reached, so this page is out of date." : error.message;
}

async function open() {
  leaving.abort();
  const view = new View((leaving = new AbortController()).signal);
  const [title, page] = PAGES[view.name];
  const link = ([name, [text]]) => h("a", { href: `#/${name}`, "aria-current": name === view.name && "page" }, text);
  update(document.querySelector("nav"), Object.entries(PAGES).map(link));
  document.title = `${title} · Slackwater`;
  document.querySelector("dialog")?.close();
  main.setAttribute("aria-busy", "true");
  showTrouble(null);
  let content = [];
  try {
    content = await page(view);
    await view.load();
  } catch (error) {
    showTrouble(error);
  }
  if (view.signal.aborted) return;
  main.replaceChildren(h("div.live", content));
  main.setAttribute("aria-busy", "false");
  scrollTo(0, 0);
}

const themeButton = document.querySelector("#theme");
const nameOtherTheme = () => (themeButton.textContent = theme() === "dark" ? "Light theme" : "Dark theme");
themeButton.onclick = () => {
  switchTheme();
  nameOtherTheme();
};
document.querySelector("#log-out").onclick = () => admin("DELETE", "session").then(() => location.reload(), showTrouble);
addEventListener("hashchange", open);
nameOtherTheme();
open();
