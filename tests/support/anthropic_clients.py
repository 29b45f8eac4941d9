"""The `anthropic` package as its users set it up, and what tests of it share."""

import os
from unittest.mock import patch

import anthropic

from tests.support.services import wait_for

WEATHER = {
    "name": "get_weather",
    "description": "The weather in a city.",
    "input_schema": {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}


def client_of(url, key):
    """Only `base_url` and `api_key` are set. The environment could add a token or headers of its own."""
    with patch.dict(os.environ):
        for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
            del os.environ[name]
        return anthropic.Anthropic(base_url=url, api_key=key)


def ask(content="Name a fruit.", **fields):
    return {"model": "m", "max_tokens": 64, "messages": [{"role": "user", "content": content}]} | fields


def streamed(client, **request):
    with client.messages.stream(**request) as stream:
        return stream.get_final_message()


def results_of(client, batch, timeout_s=60):
    """By `custom_id`, once the batch has ended."""
    wait_for(lambda: client.messages.batches.retrieve(batch.id).processing_status == "ended", timeout_s)
    return {each.custom_id: each.result for each in client.messages.batches.results(batch.id)}


def queued(client, **request):
    batch = client.messages.batches.create(requests=[{"custom_id": "a", "params": request}])
    result = results_of(client, batch)["a"]
    assert result.type == "succeeded", result
    return result.message


def plain(client, **request):
    return client.messages.create(**request)


def blocks_of(message):
    """The content, without the ids of tool calls, which differ between runs."""
    return [block.model_dump(exclude_none=True, exclude={"id"}) for block in message.content]


def check_a_real_model(server, model, *, names_stop_sequences):
    """Messages, streams, a prefill, a tool loop, token counts and a batch, on a server of the first-run model."""
    system = [{"type": "text", "text": "You are a helpful assistant. " * 8, "cache_control": {"type": "ephemeral"}}]
    france = ask("What is the capital of France?", model=model, max_tokens=12, system=system)
    greedy = {"extra_body": {"temperature": 0}}
    start = {"role": "assistant", "content": "The capital of France is"}
    prefill = france | {"max_tokens": 2, "messages": [*france["messages"], start]}
    with client_of(server.url, server.key) as client:
        first, again = plain(client, **france, **greedy), streamed(client, **france, **greedy)
        assert "Paris" in (text := first.content[0].text) and blocks_of(again) == blocks_of(first)
        assert again.usage.cache_read_input_tokens > 0 and prompt_tokens(again) == prompt_tokens(first), again.usage
        for send in (plain, streamed):
            assert send(client, **prefill, **greedy).content[0].text == " Paris."
        stopped = plain(client, **france, **greedy, stop_sequences=["Paris"])
        assert stopped.content[0].text.strip() == text.partition("Paris")[0].strip()
        assert stopped.stop_sequence == ("Paris" if names_stop_sequences else None)

        params = {"plain": france, "prefill": prefill, "long": ask("word " * 600, model=model)}
        requests = [{"custom_id": name, "params": each | {"temperature": 0}} for name, each in params.items()]
        results = results_of(client, client.messages.batches.create(requests=requests), 200)
        assert [results[name].message.content[0].text for name in ("plain", "prefill")] == [text, " Paris."]
        assert results["long"].error.error.message.startswith("prompt is too long")

        assert client.messages.count_tokens(model=model, messages=params["long"]["messages"]).input_tokens > 600

        # This small model needs a forced call. llama.cpp lets it talk first, so it is also shown an earlier call.
        chat = ask("What is the weather in Rome?", model=model, tools=[WEATHER])
        example = {"type": "tool_use", "id": "example", "name": "get_weather", "input": {"city": "Rome"}}
        chat["messages"] += [{"role": "assistant", "content": [example]}, _result_and_question("example")]
        counted = client.messages.count_tokens(model=model, messages=chat["messages"], tools=[WEATHER]).input_tokens
        sizes = []
        for send in (plain, streamed):
            answer = send(client, **chat, **greedy, tool_choice={"type": "tool", "name": "get_weather"})
            call = answer.content[-1]
            assert answer.stop_reason == "tool_use" and call.name == "get_weather", answer
            assert call.input in ({"city": "Paris"}, {"city": "Rome"})
            chat["messages"] += [answer.to_param(), _result_and_question(call.id)]
            sizes.append(prompt_tokens(answer))
        last = plain(client, **chat | {"max_tokens": 8}, **greedy, tool_choice={"type": "none"})
        assert last.content[0].text and counted == sizes[0] < sizes[1]


def _result_and_question(call_id):
    result = {"type": "tool_result", "tool_use_id": call_id, "content": "Sunny."}
    return {"role": "user", "content": [result, {"type": "text", "text": "What is the weather in Paris?"}]}


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens
