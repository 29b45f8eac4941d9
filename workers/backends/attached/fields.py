"""Which of a client's fields an attached server is sent, and under what names. docs/attached-fields.md lists them.

A field that is not named here is forwarded as it is.
"""

from typing import Any

from slackwater.core.errors import RequestError
from slackwater.core.requests import EncodeRequest, GenerateRequest, Request, Sampling, Tools
from slackwater.core.vllm_plugin import CONTROLS_FIELD
from slackwater.protocol.common.field_errors import field_error
from slackwater.protocol.common.generation import MAX_LOGPROBS, ChatFields
from slackwater.workers.backends.attached.server_info import ServerInfo, ServerKind

Body = dict[str, Any]

_VLLM, _SGLANG, _LLAMA_CPP, _OLLAMA = ServerKind.VLLM, ServerKind.SGLANG, ServerKind.LLAMA_CPP, ServerKind.OLLAMA

WITHHELD = frozenset(
    [
        *("priority", "cache_salt", "extra_key"),
        *("request_id", "rid", "session_id", "session_params", "id_slot", "slot_id"),
        *("kv_transfer_params", "ec_transfer_params", "bootstrap_host", "bootstrap_port", "bootstrap_room"),
        *("data_parallel_rank", "routed_dp_rank", "disagg_prefill_dp_rank", "disagg_local_prefill"),
        *("custom_labels", "keep_alive", "verbose", "response_fields"),
    ]
)
"""Dropped. They rank a request, reach state that other accounts use, or make the server call another host."""
WITHHELD_XARGS = WITHHELD | {CONTROLS_FIELD, "kv_cache_report_mode"}
"""vLLM also reads some of them from `vllm_xargs`."""

REFUSED: dict[str, tuple[Any, ...]] = {
    # They run the client's code on the server, or have it load what the client names.
    **dict.fromkeys(("chat_template", "custom_logit_processor", "logits_processors", "prompt_embeds", "lora_path"), ()),
    **dict.fromkeys(("image_data", "audio_data", "video_data", "web_search_options"), ()),
    # They start sequences that no account would be charged a slot for.
    "best_of": (1,),
    "n_cmpl": (1,),
    "use_beam_search": (False,),
}
"""Refused on every server, because dropping them would change the answer. Each lists its no-op values."""

TAKEN_BY: dict[str, tuple[tuple[ServerKind, ...], tuple[Any, ...]]] = {
    "top_k": ((_VLLM, _SGLANG, _LLAMA_CPP), (0, -1)),
    "min_p": ((_VLLM, _SGLANG, _LLAMA_CPP), (0,)),
    "repetition_penalty": ((_VLLM, _SGLANG, _LLAMA_CPP), (1,)),
    "logit_bias": ((_VLLM, _SGLANG, _LLAMA_CPP), ({},)),
    "ignore_eos": ((_VLLM, _SGLANG, _LLAMA_CPP), (False,)),
    "continue_final_message": ((_VLLM, _SGLANG, _LLAMA_CPP), (False,)),
    "raw": ((_VLLM, _SGLANG, _LLAMA_CPP), (False,)),
    "echo": ((_VLLM, _SGLANG), (False,)),
    "min_tokens": ((_VLLM, _SGLANG), (0,)),
    "stop_token_ids": ((_VLLM, _SGLANG), ([],)),
    "skip_special_tokens": ((_VLLM, _SGLANG), (True,)),
    "return_token_ids": ((_VLLM, _SGLANG), (False,)),
    "mm_processor_kwargs": ((_VLLM, _SGLANG), ({},)),
    "add_generation_prompt": ((_VLLM, _LLAMA_CPP), (True,)),
    "thinking_token_budget": ((_VLLM, _LLAMA_CPP), ()),
    "structured_outputs": ((_VLLM,), ()),
    "prompt_logprobs": ((_VLLM,), ()),
    "bad_words": ((_VLLM,), ([],)),
    "allowed_token_ids": ((_VLLM,), ()),
    "json_schema": ((_SGLANG, _LLAMA_CPP), ()),
    "regex": ((_SGLANG,), ()),
    "ebnf": ((_SGLANG,), ()),
    "grammar": ((_LLAMA_CPP,), ()),
    "lora": ((_LLAMA_CPP,), ()),
    "suffix": ((_SGLANG, _OLLAMA), ("",)),
    "functions": ((), ([],)),
    "function_call": ((), ("none", "auto")),
    "modalities": ((), (["text"],)),
    **dict.fromkeys(
        ("audio", "prediction", "guided_choice", "guided_grammar", "guided_json", "guided_regex"), ((), ())
    ),
}
"""Fields that some servers would ignore: the servers that act on each, and its no-op values."""

_LLAMA_CPP_NAMES = {"repetition_penalty": "repeat_penalty", "thinking_token_budget": "thinking_budget_tokens"}
_THINKING_SWITCHES = ("enable_thinking", "thinking")
"""Qwen's and GLM's templates read the first, and Kimi's and DeepSeek's the second."""
_LATER_SAMPLING = ("min_p", "min_tokens", "stop_token_ids")
_TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
_POOLING_INPUTS = frozenset(("input", "content", "text", "texts", "query", "documents", "top_n"))
_POOLING_FORMATS = ("encoding_format", "embed_dtype", "endianness")
_OURS = {"model", "messages", "prompt", "input", *ChatFields.model_fields}


def generation_fields(request: GenerateRequest, info: ServerInfo) -> Body:
    """Raises `RequestError` for a field that the server would ignore, or must not get."""
    fields = _allowed(request.forwarded.fields if request.forwarded else _stored_fields(request, info))
    if request.continue_final_message:  # SGLang has no second field.
        fields |= {"continue_final_message": True} | ({} if info.kind is _SGLANG else {"add_generation_prompt": False})
    for name in [name for name in fields if name in TAKEN_BY]:
        servers, no_op_values = TAKEN_BY[name]
        if info.kind not in (*servers, ServerKind.OTHER) and fields.pop(name) not in no_op_values:
            raise _ignored(name, info)
    fields.pop("raw", None)
    if "prompt_logprobs" in fields and fields["prompt_logprobs"] not in range(MAX_LOGPROBS + 1):
        raise field_error(("prompt_logprobs",), f"must be a whole number from 0 to {MAX_LOGPROBS}")
    if not request.sampling.temperature:  # Servers refuse a `top_p` of 0, or a tiny temperature. Both mean greedy.
        fields["temperature"] = 0
        if fields.get("top_p") == 0:
            del fields["top_p"]
    if fields.get("top_k") == 0 and info.kind is _SGLANG:
        fields["top_k"] = -1
    _adapt_tools(fields, request, info)
    _adapt_response_format(fields, request, info)
    if request.messages is not None:
        _adapt_reasoning(fields, info)
    elif info.kind is _OLLAMA and request.sampling.logprobs is not None:
        raise _ignored("logprobs", info)
    if info.kind is _LLAMA_CPP:
        return {_LLAMA_CPP_NAMES.get(name, name): value for name, value in fields.items()}
    return fields


def pooling_fields(request: EncodeRequest, info: ServerInfo) -> Body:
    fields = _allowed(request.forwarded.fields) if request.forwarded else {}
    if fields.get("encoding_format") == "float":
        del fields["encoding_format"]
    for name in _POOLING_FORMATS:
        if name in fields:
            raise field_error((name,), "cannot be forwarded, because Slackwater reads vectors as numbers; leave it out")
    if request.truncate and info.kind is _VLLM:
        fields.setdefault("truncate_prompt_tokens", -1)
    return {name: value for name, value in fields.items() if name not in _POOLING_INPUTS}


def model_name(request: Request, info: ServerInfo) -> str:
    if not (adapter := request.forwarded and request.forwarded.adapter):
        return info.model
    return f"{info.model}:{adapter}" if info.kind is _SGLANG else adapter


def _allowed(given: Body) -> Body:
    fields = {}
    for name, value in given.items():
        # Ollama matches names in any case, so `Model` would replace `model`.
        folded = name.casefold()
        if folded in WITHHELD or (folded != name and folded in _OURS):
            continue
        if name not in REFUSED:
            fields[name] = value
        elif value not in REFUSED[name]:
            raise field_error((name,), "is not supported on a shared server; leave it out")
    if isinstance(extra := fields.get("vllm_xargs"), dict):
        fields["vllm_xargs"] = {name: value for name, value in extra.items() if name not in WITHHELD_XARGS}
    return fields


def _stored_fields(request: GenerateRequest, info: ServerInfo) -> Body:
    """For a request that does not say which fields its client set, as release 73b6fa9 stored them.

    A default cannot be told from a value that was asked for, so it is sent.
    """
    sampling, unset = request.sampling, Sampling()
    fields: Body = {"temperature": sampling.temperature, "top_p": sampling.top_p}
    for name in ("presence_penalty", "frequency_penalty", "logit_bias", "seed", "stop", "ignore_eos", *_LATER_SAMPLING):
        if (value := getattr(sampling, name)) != getattr(unset, name):
            fields[name] = value
    if info.kind is not ServerKind.OTHER or sampling.top_k or sampling.repetition_penalty != 1:
        fields |= {"top_k": sampling.top_k or -1, "repetition_penalty": sampling.repetition_penalty}
    if info.kind is _LLAMA_CPP:
        fields.setdefault("min_p", 0)
    if request.echo:
        fields["echo"] = True
    if request.schema is not None:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": request.schema}}
    if request.template_kwargs:
        fields["chat_template_kwargs"] = request.template_kwargs
    if tools := request.tools:
        choice = "required" if tools.required else "auto"
        fields |= {"tools": tools.nested(), "tool_choice": choice, "parallel_tool_calls": tools.parallel}
        for sent, tool in zip(fields["tools"], tools.offered, strict=True):
            sent["function"] |= {"strict": True} if tool.strict else {}
    return fields


def _adapt_tools(fields: Body, request: GenerateRequest, info: ServerInfo) -> None:
    tools = request.tools  # None for the choice "none", which Ollama would ignore.
    if request.messages is None or not fields.get("tools") or (tools is None and info.kind is _OLLAMA):
        for name in _TOOL_FIELDS:
            fields.pop(name, None)
        return
    fields["tools"] = [_nested_tool(tool) for tool in fields["tools"]]
    if tools and tools.only is not None:  # Few servers know `allowed_tools`.
        allowed = [tool for tool in fields["tools"] if tool["function"]["name"] in tools.only]
        fields |= {"tools": allowed, "tool_choice": "auto"}
    if tools and tools.required:
        fields |= _forced_call(fields["tools"], tools, info)


def _nested_tool(tool: Body) -> Body:
    """Workers AI and the Responses API put a function's fields at the top of its tool."""
    if tool.get("function"):
        return tool if tool.get("type") else tool | {"type": "function"}
    function = {name: value for name, value in tool.items() if name not in ("type", "function")}
    return {"type": "function", "function": function}


def _forced_call(offered: list[Body], tools: Tools, info: ServerInfo) -> Body:
    if info.kind is _OLLAMA:
        raise field_error(("tool_choice",), 'cannot force a call on Ollama; send "auto" or "none"')
    if tools.named is None:
        return {"tool_choice": "required"}
    if info.kind is _LLAMA_CPP:  # It ignores a named choice.
        named = [tool for tool in offered if tool["function"]["name"] == tools.named]
        return {"tools": named, "tool_choice": "required", "parallel_tool_calls": False}
    return {"tool_choice": {"type": "function", "function": {"name": tools.named}}}


def _adapt_response_format(fields: Body, request: GenerateRequest, info: ServerInfo) -> None:
    if request.schema is None:
        return
    given = fields["response_format"]
    if given["type"] == "json_schema":  # Workers AI's clients send the schema bare.
        wrapper = given["json_schema"] if "schema" in given["json_schema"] else {"schema": request.schema}
        fields["response_format"] = given | {"json_schema": {"name": "answer"} | wrapper}
    if request.messages is None and info.kind is _OLLAMA:
        raise _ignored("response_format", info)
    if request.messages is None and info.kind is _LLAMA_CPP:
        fields.setdefault("json_schema", request.schema)


def _adapt_reasoning(fields: Body, info: ServerInfo) -> None:
    """gpt-oss reads `reasoning_effort` at the top of the body, and other models a variable of their template."""
    effort, kwargs = fields.get("reasoning_effort"), fields.get("chat_template_kwargs", {})
    switch = next((kwargs[name] for name in _THINKING_SWITCHES if name in kwargs), None)
    if info.kind is _OLLAMA:  # It has no template variables, and thinks unless the effort is "none".
        if unknown := kwargs.keys() - {*_THINKING_SWITCHES, "reasoning_effort"}:
            raise field_error(("chat_template_kwargs", min(unknown)), "would be ignored by Ollama; leave it out")
        fields.pop("chat_template_kwargs", None)
        if effort := "none" if switch is False else kwargs.get("reasoning_effort", effort):
            fields["reasoning_effort"] = effort
    elif effort and info.kind is not ServerKind.OTHER:
        implied = dict.fromkeys(_THINKING_SWITCHES, effort != "none" if switch is None else switch)
        fields["chat_template_kwargs"] = implied | ({} if effort == "none" else {"reasoning_effort": effort}) | kwargs


def _ignored(name: str, info: ServerInfo) -> RequestError:
    return field_error((name,), f"would be ignored by {info.kind}, which runs this model; leave it out")
