"""LiteLLM, LangChain and pydantic-ai, as their own manuals use them, against the server in the environment."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

URL, KEY, MODEL, EMBEDDER = (os.environ[name] for name in ("URL", "KEY", "MODEL", "EMBEDDER"))
QUESTION = "What is the capital of France?"


class Capital(BaseModel):
    """A country's capital."""

    city: Literal["Paris", "Tokyo"]
    on_a_river: bool


def temperature(city: Literal["Paris", "Tokyo"]) -> str:
    """Get the temperature in a city."""
    CALLS.append(city)
    return "21 degrees"


CALLS = []


def litellm(provider):
    import litellm

    where = {"api_base": f"{URL}/v1" if provider == "openai" else URL, "api_key": KEY}
    asked = {"model": f"{provider}/{MODEL}", "temperature": 0, "max_tokens": 60, **where}
    messages = [{"role": "user", "content": QUESTION}]
    assert "Paris" in litellm.completion(messages=messages, **asked).choices[0].message.content
    chunks = litellm.completion(messages=messages, stream=True, **asked)
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    Capital.model_validate_json(
        litellm.completion(messages=messages, response_format=Capital, **asked).choices[0].message.content
    )
    if provider != "openai":
        return
    assert len(litellm.embedding(f"openai/{EMBEDDER}", ["A pear."], **where).data[0]["embedding"]) == 384

    body = {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 12}
    lines = (
        json.dumps({"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body}) for name in "ab"
    )
    Path("batch.jsonl").write_text("\n".join(lines))
    where["custom_llm_provider"] = "openai"
    with Path("batch.jsonl").open("rb") as lines:
        file = litellm.create_file(file=lines, purpose="batch", **where)
    batch = litellm.create_batch("24h", "/v1/chat/completions", file.id, **where)
    while (batch := litellm.retrieve_batch(batch.id, **where)).status in ("validating", "in_progress"):
        time.sleep(0.2)
    results = map(json.loads, litellm.file_content(batch.output_file_id, **where).content.splitlines())
    answers = {each["custom_id"]: each["response"]["body"]["choices"][0]["message"]["content"] for each in results}
    assert sorted(answers) == ["a", "b"] and all("Paris" in answer for answer in answers.values())
    assert batch.id in [each.id for each in litellm.list_batches(**where).data]


def langchain(provider):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    options = {"model": MODEL, "api_key": KEY, "temperature": 0, "max_tokens": 80}
    if provider == "anthropic":
        model = ChatAnthropic(base_url=URL, **options)
    else:
        model = ChatOpenAI(base_url=f"{URL}/v1", use_responses_api=provider == "responses", **options)
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Capital, method=method).invoke(QUESTION), Capital)

    thermometer, messages = tool(temperature), [HumanMessage("How warm is it in Paris?")]
    forced = model.bind_tools([thermometer], tool_choice="temperature")
    first, *rest = forced.stream(messages)
    (call,) = (asked := sum(rest, first)).tool_calls
    assert call["args"] == forced.invoke(messages).tool_calls[0]["args"]
    answer = model.bind_tools([thermometer]).invoke([*messages, asked, thermometer.invoke(call)])
    assert len(CALLS) == 1 and answer.usage_metadata["output_tokens"] > 0


def pydantic_ai(provider):
    from pydantic_ai import Agent, NativeOutput
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if provider == "anthropic":
        model = AnthropicModel(MODEL, provider=AnthropicProvider(base_url=URL, api_key=KEY))
    else:
        kind = OpenAIResponsesModel if provider == "responses" else OpenAIChatModel
        model = kind(MODEL, provider=OpenAIProvider(base_url=f"{URL}/v1", api_key=KEY))
    settings = {"temperature": 0, "max_tokens": 80, "parallel_tool_calls": False}
    assert "Paris" in "".join(Agent(model, model_settings=settings).run_stream_sync(QUESTION).stream_text(delta=True))
    for output in (Capital, *[NativeOutput(Capital)] * (provider != "anthropic")):
        assert isinstance(Agent(model, output_type=output, model_settings=settings).run_sync(QUESTION).output, Capital)
    agent = Agent(model, output_type=temperature, model_settings=settings)
    assert (agent.run_sync("How warm is it in Paris?").output, len(CALLS)) == ("21 degrees", 1)


if __name__ == "__main__":
    {"litellm": litellm, "langchain": langchain, "pydantic_ai": pydantic_ai}[sys.argv[1]](sys.argv[2])
