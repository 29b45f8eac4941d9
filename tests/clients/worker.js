// The real `env.AI` in workerd, and the module that stands in for it.
import { slackwaterAI } from "slackwater-ai.js";

const question = { prompt: "What is the capital of France?", temperature: 0 };

function expect(found, what) {
  if (!found) throw new Error(`${what} is wrong`);
}

async function exercise(AI, model, session) {
  const job = await AI.run(model, { requests: [{ ...question, external_reference: "a" }] }, { queueRequest: true });
  let polled;
  while (!(polled = await AI.run(model, { request_id: job.request_id })).responses) await scheduler.wait(200);
  expect(job.status === "queued" && polled.responses[0].result.response.includes("Paris"), "the queued answer");
  expect(/Paris[^]*\[DONE\]/.test(await new Response(await AI.run(model, { ...question, stream: true })).text()), "the stream");

  const long = { prompt: `${session} ${"The tide turns. ".repeat(20)}`, max_tokens: 1 };
  const headers = { "x-session-affinity": session };
  await AI.run(model, long, { extraHeaders: headers });
  expect((await AI.run(model, long, { headers })).usage.prompt_tokens_details.cached_tokens >= 64, "the cache hit");
  expect((await AI.run("nothing", question).catch((error) => error.message)).startsWith("5007: "), "the error");
}

export default {
  async test(_, env) {
    await exercise(env.AI, env.MODEL, "binding");
    expect((await env.AI.models({ search: env.MODEL }))[0].name === env.MODEL, "the model search");
    await exercise(slackwaterAI({ url: "http://slackwater.invalid", key: "" }), env.MODEL, "module");
  },
};
