// npm's `cloudflare` and `workers-ai-provider`, against the server in the environment.
import assert from "node:assert/strict";
import { embedMany, generateText, Output, rerank, stepCountIs, streamText, tool } from "ai";
import Cloudflare from "cloudflare";
import { createWorkersAI } from "workers-ai-provider";
import { z } from "zod";

const { URL: url, KEY: key, MODEL: name, EMBEDDER: embedder } = process.env;
const account_id = "a";
const question = { prompt: "What is the capital of France?", temperature: 0 };

const client = new Cloudflare({ apiToken: key, baseURL: `${url}/client/v4` });
const job = await client.ai.run(name, { account_id, requests: [question] }, { query: { queueRequest: true } });
let polled;
while (!(polled = await client.ai.run(name, { account_id, request_id: job.request_id })).responses) await new Promise((go) => setTimeout(go, 200));
assert.match(polled.responses[0].result.response, /Paris/);
assert.match(await (await client.ai.run(name, { account_id, ...question, stream: true }).asResponse()).text(), /Paris[^]*\[DONE\]/);

const onLoopback = (address, options) => fetch(url + new URL(address).pathname + new URL(address).search, options);
const workers = createWorkersAI({ accountId: account_id, apiKey: key, fetch: onLoopback });
const model = workers("@cf/chat", { sessionAffinity: "s" });
for (const run of [generateText, streamText]) {
  const asked = [];
  const capital = tool({
    inputSchema: z.object({ country: z.enum(["France"]) }),
    execute: async (input) => (asked.push(input), "It is Paris."),
  });
  const prepareStep = ({ stepNumber }) => ({ toolChoice: stepNumber ? "none" : { type: "tool", toolName: "capital" } });
  const result = await run({ model, ...question, tools: { capital }, prepareStep, stopWhen: stepCountIs(2), maxOutputTokens: 60 });
  assert.match(await result.text, /Paris/);
  assert.deepEqual([asked, (await result.steps).length], [[{ country: "France" }], 2]);
}
const { output } = await generateText({ model, ...question, output: Output.object({ schema: z.object({ city: z.enum(["Paris", "Rome"]) }) }) });
assert.ok(["Paris", "Rome"].includes(output.city));

const values = ["A pear.", "Paris is in France."];
assert.equal((await embedMany({ model: workers.textEmbedding(embedder), values })).embeddings[1].length, 384);
assert.equal((await rerank({ model: workers.reranking(embedder), query: question.prompt, documents: values })).rerankedDocuments[0], values[1]);
