// The app shell: navigation, the theme and logging out.

import { admin } from "./api.js";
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
import { toast } from "./parts.js";
import { switchTheme, theme } from "./theme.js";
import { View } from "./view.js";

// A page reads from the server only inside `view.live`, which tries again until the server answers.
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
const main = document.querySelector("main");
let leaving = new AbortController();

async function open() {
  leaving.abort();
  const view = new View((leaving = new AbortController()).signal);
  const current = Object.hasOwn(PAGES, view.name) ? view.name : "overview";
  const [title, page] = PAGES[current];
  const link = ([name, [text]]) => h("a", { href: `#/${name}`, "aria-current": name === current && "page" }, text);
  update(document.querySelector("nav"), Object.entries(PAGES).map(link));
  document.title = `${title} · Slackwater`;
  document.querySelector("dialog")?.close();
  main.setAttribute("aria-busy", "true");
  main.replaceChildren(h("div.live", page(view)));
  scrollTo(0, 0);
  await view.load();
  if (!view.signal.aborted) main.setAttribute("aria-busy", "false");
}

/** A double click counts once. Its second click would repeat the action, or hit the button that replaced the first. */
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button") || event.target.closest(".pager")) return;
  event.preventDefault();
  event.stopPropagation();
}

const themeButton = document.querySelector("#theme");
const nameOtherTheme = () => (themeButton.textContent = theme() === "dark" ? "Light theme" : "Dark theme");
themeButton.onclick = () => {
  switchTheme();
  nameOtherTheme();
};
document.querySelector("#log-out").onclick = () =>
  admin("DELETE", "session").then(
    () => location.reload(),
    (error) => toast(error.message, "bad"),
  );
addEventListener("click", ignoreSecondClick, { capture: true });
addEventListener("hashchange", open);
nameOtherTheme();
open();
