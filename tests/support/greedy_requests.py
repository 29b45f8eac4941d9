"""Requests with short greedy answers, for the model of thinking_model.py."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tests.support.answers import CHAT, COMPLETIONS, Answer

VLLM, LLAMA_CPP, OLLAMA = "vllm", "llama.cpp", "ollama"


@dataclass(frozen=True)
class Case:
    name: str
    fields: dict
    shows: Callable[[Answer], object]
    """True of the server's own answer only if the fields took effect, so that a dropped field changes the answer."""
    servers: tuple[str, ...] = (VLLM, LLAMA_CPP, OLLAMA)
    native: dict[str, dict] = field(default_factory=dict)
    """For a server that ignores one of the fields: what its own client would add to get the same effect."""

    @property
    def path(self) -> str:
        return CHAT if "messages" in self.fields else COMPLETIONS

    @property
    def body(self) -> dict:
        return {"temperature": 0} | self.fields


def user(text: str) -> dict:
    return {"role": "user", "content": text}


def _thought(country: str, capital: str) -> list[dict]:
    # vLLM and Ollama read `reasoning`. llama.cpp reads `reasoning_content`.
    thought = dict.fromkeys(("reasoning", "reasoning_content"), f"I recall {country}")
    return [user(f"Capital of {country}?"), {"role": "assistant", "content": capital} | thought]


def _call(city: str) -> list[dict]:
    call = {"id": city, "type": "function", "function": {"name": "weather", "arguments": f'{{"city": "{city}"}}'}}
    return [
        user(f"Weather in {city}?"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": city, "content": "Sunny"},
    ]


def _object(name: str, *values: str) -> dict:
    return {
        "type": "object",
        "properties": {name: {"type": "string", "enum": list(values)}},
        "required": [name],
        "additionalProperties": False,
    }


def _tool(name: str, parameters: dict) -> dict:
    # vLLM holds a call to its parameters only with `strict`.
    return {"type": "function", "function": {"name": name, "strict": True, "parameters": parameters}}


_ITALY = [user("What is the capital of Italy?"), {"role": "assistant", "content": "The capital of Italy is Rome."}]
_FRANCE = {"messages": [*_ITALY, user("What is the capital of France?")], "max_tokens": 12}
_COUNT = {"prompt": "1, 2, 3, 4,", "max_tokens": 6}
_THOUGHTS = [*_thought("Italy", "Rome"), *_thought("Spain", "Madrid"), user("Capital of France?")]
_WEATHER = {
    "messages": [*_call("Rome"), *_call("Oslo"), user("Weather in Paris?")],
    "tools": [_tool("weather", _object("city", "Rome", "Oslo", "Paris")), _tool("clock", _object("zone", "CET"))],
    "max_tokens": 40,
}
_CITY = {"type": "json_schema", "json_schema": {"name": "city", "schema": _object("city", "Paris")}}
_PARIS = "The capital of France is Paris."
_IS = 314
"""The id of the token " is"."""

PLAIN_CHAT = Case("chat", _FRANCE, lambda answer: answer.text == _PARIS)
CASES = [
    PLAIN_CHAT,
    Case("no-max-tokens", {"messages": _FRANCE["messages"]}, lambda answer: answer.finish_reason == "stop"),
    Case(
        "system-prompt",
        {"messages": [{"role": "system", "content": "Your name is Bob."}, user("What is your name?")], "max_tokens": 4},
        lambda answer: "Bob" in answer.text,
    ),
    Case("stop", _FRANCE | {"stop": [" is"]}, lambda answer: answer.text == "The capital of France"),
    Case(
        "logprobs",
        _FRANCE | {"max_tokens": 2, "logprobs": True, "top_logprobs": 2},
        lambda answer: len(answer.logprobs) == 6,
    ),
    Case("completion", _COUNT, lambda answer: answer.completion_tokens == 6),
    Case(
        "completion-logprobs",
        _COUNT | {"max_tokens": 2, "logprobs": 2},
        lambda answer: len(answer.logprobs) == 6,
        (VLLM, LLAMA_CPP),
    ),
    Case(
        "schema",
        _FRANCE | {"max_tokens": 30, "response_format": _CITY},
        lambda answer: '"Paris"' in answer.text,
        (VLLM, LLAMA_CPP),
    ),
    Case(
        "schema-after-a-thought",  # Ollama applies a schema to a thinking model only once it has thought.
        {"messages": _THOUGHTS, "max_tokens": 20, "response_format": _CITY},
        lambda answer: '"Paris"' in answer.text,
        (OLLAMA,),
    ),
    Case("tool-auto", _WEATHER, lambda answer: answer.calls == [["weather", '{"city": "Paris"}']]),
    Case(
        "tool-required",
        _FRANCE
        | {"tools": _WEATHER["tools"][:1], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 40},
        lambda answer: answer.calls,
        (VLLM,),  # llama.cpp lets this model talk first, for as long as it likes.
    ),
    Case(
        "tool-named",
        _WEATHER | {"tool_choice": {"type": "function", "function": {"name": "clock"}}},
        lambda answer: answer.calls == [["clock", '{"zone": "CET"}']],
        (VLLM, LLAMA_CPP),
        {LLAMA_CPP: {"tools": _WEATHER["tools"][1:], "tool_choice": "required", "parallel_tool_calls": False}},
    ),
    Case(
        "reasoning-on",
        {"messages": _THOUGHTS, "reasoning_effort": "high", "max_tokens": 12},
        lambda answer: answer.reasoning and answer.text,
    ),
    Case(
        "reasoning-off",
        {"messages": _THOUGHTS, "reasoning_effort": "none", "max_tokens": 12},
        lambda answer: answer.text and not answer.reasoning,
        native={LLAMA_CPP: {"chat_template_kwargs": {"enable_thinking": False}}},
    ),
    Case("min-p", _FRANCE | {"temperature": 2, "min_p": 1}, lambda answer: answer.text == _PARIS, (VLLM, LLAMA_CPP)),
    Case(
        "ignore-eos", _FRANCE | {"ignore_eos": True}, lambda answer: answer.completion_tokens == 12, (VLLM, LLAMA_CPP)
    ),
    Case("grammar", _FRANCE | {"grammar": 'root ::= "Lyon"'}, lambda answer: answer.text == "Lyon", (LLAMA_CPP,)),
    Case(
        "structured-outputs",
        _FRANCE | {"structured_outputs": {"choice": ["Lyon"]}},
        lambda answer: answer.text == "Lyon",
        (VLLM,),
    ),
    Case(
        "stop-token-ids",
        _FRANCE | {"stop_token_ids": [_IS]},
        lambda answer: answer.server_fields == {"stop_reason": _IS},
        (VLLM,),
    ),
    Case(
        "token-ids",
        _FRANCE | {"max_tokens": 3, "return_token_ids": True},
        lambda answer: len(answer.server_fields["token_ids"]) == 3,
        (VLLM,),
    ),
    Case("echo", _COUNT | {"echo": True}, lambda answer: answer.text.startswith(_COUNT["prompt"]), (VLLM,)),
    Case(
        "skip-special-tokens",
        _FRANCE | {"ignore_eos": True, "skip_special_tokens": False},
        lambda answer: "<|im_end|>" in answer.text,
        (VLLM,),
    ),
]
