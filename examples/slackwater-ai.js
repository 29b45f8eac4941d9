// `env.AI.run` for a Worker that is deployed on Cloudflare, whose own binding cannot be pointed at another server.
//
//   import { slackwaterAI } from "./slackwater-ai.js";
//   const AI = slackwaterAI({ url: env.SLACKWATER_URL, key: env.SLACKWATER_API_KEY });
//   const job = await AI.run(model, { requests }, { queueRequest: true });

export function slackwaterAI({ url, key }) {
  return {
    async run(model, inputs, { extraHeaders, returnRawResponse, signal, ...options } = {}) {
      const response = await fetch(`${url.replace(/\/$/, "")}/run`, {
        method: "POST",
        headers: { ...extraHeaders, authorization: `Bearer ${key}`, "content-type": "application/json", "cf-consn-model-id": model },
        body: JSON.stringify({ inputs, options }),
        signal,
      });
      if (returnRawResponse) return response;
      const isJson = response.headers.get("content-type") === "application/json";
      if (response.ok) return isJson ? response.json() : response.body;
      const [error] = isJson ? (await response.json()).errors : [{ code: response.status, message: response.statusText }];
      throw new Error(`${error.code}: ${error.message}`);
    },
  };
}
