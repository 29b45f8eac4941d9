// A chat through the same routes that clients use, as the admin account.

import { get, runPath, send } from "../api.js";
import { h, update } from "../dom.js";
import { count, milliseconds } from "../format.js";
import { Fields, numberField, selectField, textArea } from "../forms.js";
import { badge, card, empty, heading } from "../parts.js";
import { batchLink } from "./batches.js";

const POLL_MS = 200;

/** There is one chat until the browser tab reloads, so it is still there, and still answering, after a visit elsewhere. */
let chat;

export function playground(view) {
  chat ??= newChat();
  const none = empty("No model generates text", "Start one with slackwater serve or slackwater worker.");
  return [
    heading("Playground", "Stream an answer, or queue the same prompt, and compare."),
    view.live(async () => {
      const names = (await get("models")).filter((model) => model.abilities.task === "generate" && !model.removed).map((model) => model.name);
      update(chat.models, names.map((name) => h("option", { value: name, "data-key": name }, name)));
      return names.length ? chat.node : card(null, null, none);
    }, 5),
  ];
}

function newChat() {
  let [turns, running] = [[], null];
  const session = String(Math.random());
  const log = h("div.chat", { "aria-live": "polite" });
  const prompt = h("textarea", { rows: 3, "aria-label": "Message", placeholder: "Write a message. Enter sends it." });
  const [buttons, models] = [h("div.actions"), h("select")];
  const fields = new Fields(
    [
      selectField("model", "Model", models),
      textArea("system", "System prompt"),
      numberField("max_tokens", "Most tokens", null, { step: 1, min: 1 }),
      numberField("temperature", "Temperature", null, { min: 0, max: 2 }),
    ],
    { max_tokens: 128, temperature: 0.6 },
  );
  const options = h("form.body", fields.node);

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
    const { model, system, ...sampling } = fields.values;
    const body = { messages: messagesOf(system, turns), ...sampling };
    const answer = { text: "", began: performance.now(), way: answerer === queued ? "queued" : "live" };
    turns.at(-1).answers.push(answer);
    running = new AbortController();
    draw();
    try {
      await answerer({ model, body, session, signal: running.signal }, answer, draw);
    } catch (error) {
      answer.error = whyUnanswered(fields.reworded(error), answer);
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
  return { models, node: h("div.playground", card(null, null, log, h("div.composer", prompt, buttons)), card("Options", null, options)) };
}

/** An earlier turn that got no answer is left out, or whatever the server refused in it would be refused again. */
function messagesOf(system, turns) {
  const earlier = turns.slice(0, -1).flatMap(({ question, answers }) => {
    const reply = answers.findLast((answer) => answer.text)?.text;
    return reply ? [["user", question], ["assistant", reply]] : [];
  });
  return [...(system ? [["system", system]] : []), ...earlier, ["user", turns.at(-1).question]].map(([role, content]) => ({ role, content }));
}

function whyUnanswered(error, { batch }) {
  const stays = batch ? " The request is still in its batch." : "";
  if (error.name === "AbortError") return batch ? `No longer waiting.${stays}` : "Stopped.";
  return error instanceof TypeError ? `The connection to the server was lost.${stays}` : error.message;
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
    answer.hold = polled.hold?.message;
    draw();
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
  const [{ result, error }] = polled.responses;
  if (error) throw new Error(error.message);
  Object.assign(answer, { text: result.response, usage: result.usage });
}

const shown = ({ question, answers }) => [
  h("p.message.user", question),
  answers.map((answer) =>
    h(
      "div.message",
      h("p", answer.text || (!answer.ended && (answer.hold ?? "…"))),
      answer.error && h("p.bad", answer.error),
      h("div.chips", figures(answer)),
    ),
  ),
];

function figures({ way, batch, began, first, ended, usage, error }) {
  const all = [
    first && `first token ${milliseconds(first - began)}`,
    first && ended && usage?.completion_tokens > 1 && `${milliseconds((ended - first) / (usage.completion_tokens - 1))} per token`,
    ended && `${milliseconds(ended - began)} in all`,
    usage && `${count(usage.prompt_tokens)} in, ${count(usage.prompt_tokens_details.cached_tokens)} cached, ${count(usage.completion_tokens)} out`,
    batch && batchLink(batch),
  ];
  return [badge(way, ended && !error ? "working" : "idle"), all.filter(Boolean).map((figure) => h("span", figure))];
}
