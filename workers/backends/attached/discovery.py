"""Finds out which kind of server is attached, and what it supports."""

from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from slackwater.core.attachments import Attachment
from slackwater.core.errors import RequestError, StartupError
from slackwater.core.models import Capabilities
from slackwater.core.requests import GenerateRequest, Tier
from slackwater.core.vllm_plugin import PRIORITIES
from slackwater.workers.backends.attached.gauges import GAUGES, read_load
from slackwater.workers.backends.attached.server_info import ServerInfo, ServerKind
from slackwater.workers.backends.attached.upstream import NoConnection, ServerError, ServerUnavailable, Upstream

_SPARE_TOKENS = 8  # A continued text may be tokenized a little longer.
_PRIORITY_GAP = 100  # SGLang evicts for a waiting request only across a gap of over 10
_WHITE_SQUARE = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQAAAACCEkxzAAAAEklEQVR42mP4DwUMo4xRBukMAOPT/hAC2mzjAAAAAElFTkSuQmCC"
)


_TRIAL_REQUESTS: dict[str, tuple[str, dict[str, Any]]] = {
    "generate": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}),
    "embed": ("/v1/embeddings", {"input": "a"}),
    "rerank": ("/v1/rerank", {"query": "a", "documents": ["a"]}),
}
_OWNERS = {"vllm": ServerKind.VLLM, "sglang": ServerKind.SGLANG, "llamacpp": ServerKind.LLAMA_CPP}
_broke_on_image: WeakSet[Upstream] = WeakSet()
"""The trial image may have crashed these servers, so they are not sent it again once they are back."""


async def discover(upstream: Upstream, attachment: Attachment) -> ServerInfo:
    """Raises `ServerUnavailable` while the server is down, and `StartupError` if it is misconfigured."""
    listed, adapters = await _find_model(upstream, attachment)
    kind = _OWNERS.get(str(listed.get("owned_by")), ServerKind.OTHER)
    if kind is ServerKind.OTHER and "version" in await _json_or_empty(upstream, "/api/version"):
        kind = ServerKind.OLLAMA
    upstream.keeps_connections = kind is not ServerKind.LLAMA_CPP  # It silently closes one after a stream.
    info = ServerInfo(
        kind, listed["id"], listed.get("max_model_len") or listed.get("context_length") or 0, Capabilities()
    )
    inspect = {
        ServerKind.SGLANG: _inspect_sglang,
        ServerKind.LLAMA_CPP: _inspect_llama_cpp,
        ServerKind.OLLAMA: _inspect_ollama,
    }.get(kind, _inspect_by_trial)
    info = await inspect(upstream, info)
    info = replace(info, capabilities=replace(info.capabilities, attached=True, adapters=adapters))
    # A trial that failed by chance would have given the wrong task. Ollama reports its task, and a trial would make it
    # load the model.
    if kind is not ServerKind.OLLAMA and not await passes_trial(upstream, info):
        raise ServerUnavailable("it lists the model, but fails a trial request")
    if kind in GAUGES:
        info = replace(info, has_metrics=await read_load(upstream, info) is not None)
        flag = {ServerKind.VLLM: "Leave out --disable-log-stats", ServerKind.SGLANG: "Add --enable-metrics"}.get(
            kind, "Add --metrics"
        )
        if not info.has_metrics:
            info = replace(info, advice=(f"{flag}, so that traffic which goes straight to it is seen.", *info.advice))
    return info


async def check_health(upstream: Upstream, info: ServerInfo, timeout_s: float) -> None:
    """Raises `ServerUnavailable` unless the server answers and still has the model."""
    with suppress(RequestError, ServerError, LookupError, TypeError):
        if info.model in [each["id"] for each in (await upstream.json("/v1/models", None, timeout_s))["data"]]:
            return
    raise ServerUnavailable("it does not list the model")


async def passes_trial(upstream: Upstream, info: ServerInfo, *, queued: bool = False) -> bool:
    """Whether the server answers a minimal request. With `queued`, that request has the priority of queued work."""
    fields: dict[str, Any] = {"model": info.model}
    if queued and info.priorities:
        fields["priority"] = info.priorities[Tier.BATCH]
    tries = [_TRIAL_REQUESTS[info.capabilities.task]]
    if info.capabilities.task == "generate":  # A base model has no chat template.
        tries.append(("/v1/completions", {"prompt": "Hi", "max_tokens": 1}))
    for path, body in tries:
        try:
            return bool(await upstream.json(path, fields | body, 120))
        except (ServerUnavailable, ServerError):
            return False
        except RequestError:
            continue
    return True


async def default_max_tokens(upstream: Upstream, info: ServerInfo, request: GenerateRequest) -> int:
    """The context that is left after a raw prompt. Without `max_tokens`, vLLM and SGLang would stop at 16 tokens."""
    count = len(request.token_ids or (request.text or "").encode())
    if request.text:
        with suppress(ServerUnavailable):
            count = (await _json_or_empty(upstream, "/tokenize", {"model": info.model, "prompt": request.text})).get(
                "count", count
            )
    return max(info.context_length - count - _SPARE_TOKENS, 1)


async def _find_model(upstream: Upstream, attachment: Attachment) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The model's entry in the server's list, and its LoRA adapters: the entries that name it as their parent."""
    try:
        models = {str(each["id"]): each for each in (await upstream.json("/v1/models"))["data"] or ()}
    except (RequestError, ServerError, LookupError, TypeError):
        raise StartupError(f"{upstream.root}/v1/models does not list models; check the URL of --attach.") from None
    bases = [name for name, each in models.items() if not each.get("parent")] or list(models)
    wanted = attachment.model or (bases[0] if len(bases) == 1 and attachment.name not in models else attachment.name)
    if found := models.get(wanted) or models.get(f"{wanted}:latest"):
        # vLLM lists a model once for each of its names, all with the same root, and the first is its adapters' parent.
        root = found.get("root")
        names = [found["id"], *(name for name in bases if root and models[name].get("root") == root)]
        return dict(found), tuple(name for name, each in models.items() if each.get("parent") in names)
    choices = ", ".join(list(models)[:10]) or "none"
    raise StartupError(f"{upstream.root} has no model {wanted}; end its URL in ?model= and one that it has: {choices}.")


async def _json_or_empty(upstream: Upstream, path: str, body: object = None) -> dict[str, Any]:
    with suppress(RequestError, ServerError):
        return await upstream.json(path, body, timeout_s=120)
    return {}


async def _detect_task(upstream: Upstream, info: ServerInfo) -> Any:
    for task, field in (("embed", "data"), ("rerank", "results")):
        path, body = _TRIAL_REQUESTS[task]
        if (await _json_or_empty(upstream, path, {"model": info.model} | body)).get(field):
            return task
    return "generate"


async def _inspect_by_trial(upstream: Upstream, info: ServerInfo) -> ServerInfo:
    if (task := await _detect_task(upstream, info)) != "generate":
        return replace(info, capabilities=Capabilities(task))

    async def answer(content: object, **extra: object) -> dict[str, Any]:
        chat = {"model": info.model, "messages": [{"role": "user", "content": content}], "max_tokens": 1}
        return await _json_or_empty(upstream, "/v1/chat/completions", chat | extra)

    vision = False
    if upstream not in _broke_on_image:
        try:
            vision = bool(await answer([{"type": "image_url", "image_url": {"url": _WHITE_SQUARE}}]))
        except ServerUnavailable as error:
            if isinstance(error, NoConnection) or error.status not in (None, 502, 504):  # A proxy reports it as these.
                raise
            _broke_on_image.add(upstream)
    info = replace(info, capabilities=Capabilities(vision=vision))
    if info.kind is not ServerKind.VLLM:
        return info
    ranked = await answer("Hi", priority=1)  # The plug-in would hold back one with a queued priority.
    advice = [
        "Use --scheduling-policy priority. vLLM does not say whether it is on."
        if ranked
        else "Add --scheduling-policy priority."
    ]
    if ranked and not ranked.get("usage", {}).get("prompt_tokens_details"):
        advice.append("If cached_tokens is always 0, add --enable-prompt-tokens-details.")
    if not await answer(
        "Hi", tools=[{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    ):
        advice.append("For tools that are not forced, add --enable-auto-tool-choice and --tool-call-parser.")
    return replace(info, priorities=PRIORITIES if ranked else {}, advice=tuple(advice))


async def _inspect_sglang(upstream: Upstream, info: ServerInfo) -> ServerInfo:
    flags = await _json_or_empty(upstream, "/server_info") or await _json_or_empty(upstream, "/get_server_info")
    model = await _json_or_empty(upstream, "/model_info") or await _json_or_empty(upstream, "/get_model_info")
    task: Any = "generate" if model.get("is_generation", True) else await _detect_task(upstream, info)
    priorities, advice, default = {}, [], flags.get("default_priority_value")
    # With no default it ranks a request that names no priority last, so ours would outrank direct traffic.
    if flags.get("enable_priority_scheduling") and default is not None:
        priority = default + (_PRIORITY_GAP if flags.get("schedule_low_priority_values_first") else -_PRIORITY_GAP)
        priorities = dict.fromkeys((Tier.FLEX, Tier.BATCH), priority)
    else:
        advice.append("Add --enable-priority-scheduling --default-priority-value 0.")
    if not flags.get("enable_cache_report"):
        advice.append("Add --enable-cache-report, for cached_tokens.")
    if flags.get("decode_log_interval", 40) > 10:
        advice.append("Add --decode-log-interval 10, so that its gauges show direct traffic sooner.")
    capabilities = Capabilities(task, bool(model.get("has_image_understanding")), bool(flags.get("reasoning_parser")))
    return replace(info, capabilities=capabilities, priorities=priorities, advice=tuple(advice))


async def _inspect_llama_cpp(upstream: Upstream, info: ServerInfo) -> ServerInfo:
    props = await _json_or_empty(upstream, info.routed("/props"))
    tools = props.get("chat_template_caps", {}).get("supports_tools", True)
    vision, reasoning = bool(props.get("modalities", {}).get("vision")), "</think>" in props.get("chat_template", "")
    advice = ["Use --batch-size 256 or less: a live request waits for the step that is under way."]
    if not tools:
        advice.append("Its chat template knows no tools, so they are refused. --chat-template-file gives it another.")
    if props.get("total_slots") == 1:
        advice.append("Add --parallel 4 or more, so that queued requests share their steps.")
    return replace(
        info,
        context_length=props.get("default_generation_settings", {}).get("n_ctx", 0),
        capabilities=Capabilities(await _detect_task(upstream, info), vision, reasoning, tools),
        slots=props.get("total_slots"),
        advice=tuple(advice),
    )


async def _inspect_ollama(upstream: Upstream, info: ServerInfo) -> ServerInfo:
    can = (await _json_or_empty(upstream, "/api/show", {"model": info.model})).get(
        "capabilities", ["completion", "tools"]
    )
    loaded = [
        each
        for each in (await _json_or_empty(upstream, "/api/ps")).get("models") or ()
        if each.get("name") == info.model
    ]
    advice = (
        "Set OLLAMA_NUM_PARALLEL to 2 or more, or a direct request waits for a whole queued one.",
        "Ollama cuts a prompt that is too long, and does not say so. Set OLLAMA_CONTEXT_LENGTH to suit yours.",
    )
    capabilities = Capabilities(
        "embed" if "embedding" in can else "generate", "vision" in can, "thinking" in can, "tools" in can
    )
    return replace(
        info,
        context_length=loaded[0].get("context_length", 0) if loaded else 0,
        capabilities=capabilities,
        advice=advice,
    )
