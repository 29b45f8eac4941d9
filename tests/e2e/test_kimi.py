"""A tiny checkpoint in Kimi K2.5's layout, through the real service.

Its weights are random, so `logit_bias` makes it end its thought and its turn, and a grammar makes it call a tool.
"""

import json

import pytest
from openai import OpenAI

from tests.engine import kimi
from tests.support.images import image_file, image_part
from tests.support.serving import Serve

pytestmark = pytest.mark.slow

SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "count", "description": "Counts discs.", "parameters": SCHEMA}}]


def test_a_thought_an_image_and_a_tool_call_queued_and_streamed(tmp_path):
    (folder := tmp_path / "model").mkdir()
    kimi.save_tiny_kimi(folder)
    shipped, model = sorted(folder.iterdir()), "kimi"

    def ask(colour, size=(96, 40)):
        content = [image_part(image_file(colour, size)), {"type": "text", "text": "How many?"}]
        # "a" outbids the end of the thought until the penalty has worn it down.
        bias = {ord("a"): 100, kimi.IDS["</think>"]: 80}
        steering = {"temperature": 0, "logit_bias": bias, "frequency_penalty": 2, "max_tokens": 300}
        forced = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
        return {"messages": [{"role": "user", "content": content}], **forced, **steering}

    with Serve(tmp_path, "--model", str(folder), "--alias", f"{model}={folder}") as server:
        server.start()
        batch = server.submit([ask("red"), ask("blue", (200, 90))], model)
        small, large = (each["result"] for each in server.responses(batch))
        for result in (small, large):
            (choice,) = result["choices"]
            (call,) = choice["message"]["tool_calls"]
            assert set(choice["message"]["reasoning_content"]) == {"a"} and not choice["message"]["content"]
            assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "count")
            assert json.loads(call["function"]["arguments"])["n"] in (1, 2)
        assert large["usage"]["prompt_tokens"] - small["usage"]["prompt_tokens"] == 8 * 4 - 4 * 2

        queued = small["choices"][0]["message"]
        with OpenAI(api_key=server.key, base_url=f"{server.url}/v1") as client:
            deltas = [
                each.choices[0].delta for each in client.chat.completions.create(model=model, stream=True, **ask("red"))
            ]
            assert "".join(getattr(each, "reasoning_content", "") for each in deltas) == queued["reasoning_content"]
            arguments = "".join(call.function.arguments or "" for each in deltas for call in each.tool_calls or ())
            assert arguments == queued["tool_calls"][0]["function"]["arguments"]

            result = {"role": "tool", "tool_call_id": queued["tool_calls"][0]["id"], "content": "One."}
            for stop in ("<|im_end|>", "[EOS]"):
                (choice,) = client.chat.completions.create(
                    model=model,
                    messages=[*ask("red")["messages"], queued, result],
                    tools=TOOLS,
                    reasoning_effort="none",
                    logit_bias={kimi.IDS[stop]: 100},
                    max_tokens=5,
                ).choices
                assert (choice.finish_reason, choice.message.content or "") == ("stop", "")
    assert sorted(folder.iterdir()) == shipped
