// A chat through the same routes that clients use, as the admin account.

import { get, runPath, send } from "../api.js";
import { h, update } from "../dom.js";
import { count, milliseconds } from "../format.js";
import { badge, card, empty, field, heading, numberInput, numberOf, select } from "../parts.js";
import { batchLink } from "./batches.js";
import { noWorkers } from "./workers.js";

const POLL_MS = 200;

export async function playground(view) {
  const models = (await get("models")).map((model) => model.name);
  const title = heading("Playground", "Stream an answer, or queue the same prompt, and compare.");
  if (!models.length) return [title, card(null, null, noWorkers())];

  let [turns, running] = [[], null];
  const session = String(Math.random());
  const log = h("div.chat", { "aria-live": "polite" });
  const prompt = h("textarea", { rows: 3, "aria-label": "Message", placeholder: "Write a message. Enter sends it." });
  const buttons = h("div.actions");
  const options = h(
    "form.body",
    field("Model", select({ name: "model" }, models)),
    field("System prompt", h("textarea", { name: "system", rows: 4 })),
    field("Most tokens", numberInput("max_tokens", 128, { step: 1, min: 1 })),
    field("Temperature", numberInput("temperature", 0.6, { max: 2 })),
  );

  function draw() {
    update(log, turns.length ? turns.map(shown) : empty("Nothing asked yet", "A second turn shows how much of the prompt the cache remembered."));
    log.scrollTop = log.scrollHeight;
    const button = (label, onclick, disabled, kind = "plain") => h(`button.${kind}`, { type: "button", onclick, disabled }, label);
    update(
      buttons,
      button("Clear", clear, !turns.length || Boolean(running), "quiet"),
      button(prompt.value.trim() || !turns.length ? "Queue" : "Queue the same", () => ask(queued), Boolean(running)),
      running ? button("Stop", () => running.abort()) : button("Send", () => ask(streamed), false, "primary"),
    );
  }

  function clear() {
    turns = [];
    draw();
  }

  /** With nothing typed, it asks the last question again. */
  async function ask(answerer) {
    if (running || !options.reportValidity()) return;
    if (prompt.value.trim()) turns.push({ question: prompt.value, answers: [] });
    if (!turns.length) return;
    prompt.value = "";
    const { model, system, max_tokens: most, temperature } = Object.fromEntries(new FormData(options));
    const said = turns.flatMap(({ question, answers }) => [["user", question], ["assistant", answers.at(-1)?.text ?? ""]]);
    const messages = [...(system ? [["system", system]] : []), ...said.slice(0, -1)].map(([role, content]) => ({ role, content }));
    const body = { messages, max_tokens: numberOf(most), temperature: numberOf(temperature) };
    const answer = { text: "", began: performance.now(), way: answerer === queued ? "queued" : "sync" };
    turns.at(-1).answers.push(answer);
    running = new AbortController();
    draw();
    try {
      await answerer({ model, body, session, signal: AbortSignal.any([running.signal, view.signal]) }, answer, draw);
    } catch (error) {
      answer.error = error.name === "AbortError" ? (answer.batch ? "No longer waiting. It stays queued." : "Stopped.") : error.message;
    }
    [answer.ended, running] = [performance.now(), null];
    draw();
  }

  prompt.oninput = draw;
  prompt.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    ask(streamed);
  };
  draw();
  return [title, h("div.playground", card(null, null, log, h("div.composer", prompt, buttons)), card("Options", null, options))];
}

async function streamed({ model, body, session, signal }, answer, draw) {
  const asked = { stream: true, stream_options: { include_usage: true }, options: { headers: { "x-session-affinity": session } } };
  const response = await send("POST", "/v1/chat/completions", { ...body, ...asked, model }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; draw()) {
    const events = (rest + piece.value).split("\n\n");
    rest = events.pop();
    answer.first ??= performance.now();
    for (const chunk of events.filter((event) => event.startsWith("data: {")).map((event) => JSON.parse(event.slice(6)))) {
      if (chunk.error) throw new Error(chunk.error.message);
      answer.text += chunk.choices[0]?.delta.content ?? "";
      answer.usage = chunk.usage ?? answer.usage;
    }
  }
}

async function queued({ model, body, signal }, answer, draw) {
  const run = async (sent) => (await (await send("POST", runPath(model), sent, signal)).json()).result;
  answer.batch = (await run({ ...body, queueRequest: true })).request_id;
  draw();
  let polled;
  while (!(polled = await run({ request_id: answer.batch })).responses) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
  const [{ result, error }] = polled.responses;
  if (error) throw new Error(error.message);
  Object.assign(answer, { text: result.response, usage: result.usage });
}

const shown = ({ question, answers }) => [
  h("p.message.user", question),
  answers.map((answer) =>
    h("div.message", h("p", answer.text || (!answer.ended && "…")), answer.error && h("p.bad", answer.error), h("div.chips", figures(answer))),
  ),
];

function figures({ way, batch, began, first, ended, usage }) {
  const all = [
    first && `first token ${milliseconds(first - began)}`,
    first && ended && usage?.completion_tokens > 1 && `${milliseconds((ended - first) / (usage.completion_tokens - 1))} per token`,
    ended && `${milliseconds(ended - began)} in all`,
    usage && `${count(usage.prompt_tokens)} in, ${count(usage.prompt_tokens_details.cached_tokens)} cached, ${count(usage.completion_tokens)} out`,
    batch && batchLink(batch),
  ];
  return [badge(way, way === "sync" ? "active" : "working"), all.filter(Boolean).map((figure) => h("span", figure))];
}
