"""Which server this is, what it offers, and how loaded it is."""

from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, NamedTuple
from urllib.parse import quote

from prometheus_client.parser import text_string_to_metric_families

from slackwater.core.attachments import Attachment
from slackwater.core.errors import RequestError, StartupError
from slackwater.core.models import Abilities
from slackwater.core.requests import GenerateRequest
from slackwater.workers.attached.upstream import Fault, Outage, Upstream

_SPARE_TOKENS = 8  # A continued text may be tokenized a little longer.
_PRIORITY_GAP = 100  # SGLang evicts for a waiting request only across a gap of over 10
_WHITE_SQUARE = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQAAAACCEkxzAAAAEklEQVR42mP4DwUMo4xRBukMAOPT/hAC2mzjAAAAAElFTkSuQmCC"
)


class Server(StrEnum):
    VLLM = "vLLM"
    SGLANG = "SGLang"
    LLAMA_CPP = "llama.cpp"
    OLLAMA = "Ollama"
    OTHER = "an OpenAI-compatible server"


# Running requests, waiting ones, and the share of the KV cache in use.
_GAUGES = {
    Server.VLLM: ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"),
    Server.SGLANG: ("sglang:num_running_reqs", "sglang:num_queue_reqs", "sglang:token_usage"),
    Server.LLAMA_CPP: ("llamacpp:requests_processing", "llamacpp:requests_deferred", "llamacpp:kv_cache_usage_ratio"),
}
_LEAST: dict[str, tuple[str, dict[str, Any]]] = {
    "generate": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}),
    "embed": ("/v1/embeddings", {"input": "a"}),
    "rerank": ("/v1/rerank", {"query": "a", "documents": ["a"]}),
}
_OWNERS = {"vllm": Server.VLLM, "sglang": Server.SGLANG, "llamacpp": Server.LLAMA_CPP}


class Load(NamedTuple):
    requests: int
    """Running and waiting, ours included."""
    kv_share: float | None


@dataclass(frozen=True, slots=True)
class Facts:
    server: Server
    model: str
    context_length: int
    """0 where the server does not say."""
    abilities: Abilities
    slots: int | None = None
    has_metrics: bool = False
    queued_priority: int | None = None
    """What ranks a request below those that name no priority."""
    advice: tuple[str, ...] = ()

    @property
    def continues(self) -> bool:
        return self.server in _GAUGES

    @property
    def gauge_lag_s(self) -> float:
        return 3.0 if self.server is Server.SGLANG else 1.0

    @property
    def takes_salt(self) -> bool:
        return self.server in (Server.VLLM, Server.SGLANG)


async def discover(upstream: Upstream, attachment: Attachment) -> Facts:
    """Raises `Outage` while it is down, and `StartupError` for what waiting will not mend."""
    listed = await _listed(upstream, attachment)
    server = _OWNERS.get(str(listed.get("owned_by")), Server.OTHER)
    if server is Server.OTHER and "version" in await _optional(upstream, "/api/version"):
        server = Server.OLLAMA
    upstream.keeps_connections = server is not Server.LLAMA_CPP  # It ends one after a stream, without saying so.
    facts = Facts(server, listed["id"], listed.get("max_model_len") or listed.get("context_length") or 0, Abilities())
    ask = {Server.SGLANG: _of_sglang, Server.LLAMA_CPP: _of_llama_cpp, Server.OLLAMA: _of_ollama}.get(
        server, _by_trying
    )
    facts = await ask(upstream, facts)
    # A trial that failed by chance would give it the wrong task. Ollama says its own, and would load the model.
    if server is not Server.OLLAMA and not await works(upstream, facts):
        raise Outage("it lists the model, but fails a trial request")
    if server in _GAUGES:
        facts = replace(facts, has_metrics=await read_load(upstream, facts) is not None)
        flag = {Server.VLLM: "Leave out --disable-log-stats", Server.SGLANG: "Add --enable-metrics"}.get(
            server, "Add --metrics"
        )
        if not facts.has_metrics:
            facts = replace(
                facts, advice=(f"{flag}, so that traffic which goes straight to it is seen.", *facts.advice)
            )
    return facts


async def check(upstream: Upstream, facts: Facts, silent_s: float) -> None:
    """Raises `Outage` unless it answers and still has the model."""
    with suppress(RequestError, Fault, LookupError, TypeError):
        if facts.model in [each["id"] for each in (await upstream.json("/v1/models", None, silent_s))["data"]]:
            return
    raise Outage("it does not list the model")


async def works(upstream: Upstream, facts: Facts) -> bool:
    """Whether it answers the least of requests. If not, a failure says nothing about the request that met it."""
    tries = [_LEAST[facts.abilities.task]]
    if facts.abilities.task == "generate":  # A base model has no chat template.
        tries.append(("/v1/completions", {"prompt": "Hi", "max_tokens": 1}))
    for path, body in tries:
        try:
            return bool(await upstream.json(path, {"model": facts.model} | body, 120))
        except (Outage, Fault):
            return False
        except RequestError:
            continue
    return True


async def room_after(upstream: Upstream, facts: Facts, request: GenerateRequest) -> int:
    """For a raw prompt with no limit of its own, which vLLM and SGLang would give 16 tokens."""
    count = len(request.token_ids or (request.text or "").encode())
    if request.text:
        with suppress(Outage):
            count = (await _optional(upstream, "/tokenize", {"model": facts.model, "prompt": request.text})).get(
                "count", count
            )
    return max(facts.context_length - count - _SPARE_TOKENS, 1)


async def read_load(upstream: Upstream, facts: Facts, silent_s: float = 30.0) -> Load | None:
    names = _GAUGES[facts.server]
    try:
        text = (await upstream.read(_routed("/metrics", facts), None, silent_s)).decode(errors="replace")
        wanted = "\n".join(line for line in text.splitlines() if line.startswith(names))  # of a thousand lines
        samples = [sample for family in text_string_to_metric_families(wanted) for sample in family.samples]
    except (RequestError, Fault, ValueError):
        return None
    except Outage as outage:
        if outage.status in (401, 403):  # A proxy may keep that path to itself.
            return None
        raise
    # SGLang has a series for each priority beside the total, and may have one for each rank of a tensor-parallel group.
    running, waiting, kv = (
        [
            s.value
            for s in samples
            if s.name == name and not s.labels.get("priority") and s.labels.get("tp_rank", "0") == "0"
        ]
        for name in names
    )
    if not running and f"# TYPE {names[0]}" not in text:  # A gauge has no series until it is first set.
        return None
    return Load(round(sum(running) + sum(waiting)), max(kv, default=None))


def _routed(path: str, facts: Facts) -> str:
    return f"{path}?model={quote(facts.model, safe='')}" if facts.server is Server.LLAMA_CPP else path


async def _listed(upstream: Upstream, attachment: Attachment) -> dict[str, Any]:
    try:
        models = {str(each["id"]): each for each in (await upstream.json("/v1/models"))["data"] or ()}
    except (RequestError, Fault, LookupError, TypeError):
        raise StartupError(f"{upstream.root}/v1/models does not list models; check the URL of --attach.") from None
    wanted = attachment.model or (attachment.name if len(models) != 1 else next(iter(models)))
    if found := models.get(wanted) or models.get(f"{wanted}:latest"):
        return dict(found)
    choices = ", ".join(list(models)[:10]) or "none"
    raise StartupError(f"{upstream.root} has no model {wanted}; end its URL in ?model= and one that it has: {choices}.")


async def _optional(upstream: Upstream, path: str, body: object = None) -> dict[str, Any]:
    with suppress(RequestError, Fault):
        return await upstream.json(path, body, silent_s=120)
    return {}


async def _task(upstream: Upstream, facts: Facts) -> Any:
    for task, field in (("embed", "data"), ("rerank", "results")):
        path, body = _LEAST[task]
        if (await _optional(upstream, path, {"model": facts.model} | body)).get(field):
            return task
    return "generate"


async def _by_trying(upstream: Upstream, facts: Facts) -> Facts:
    if (task := await _task(upstream, facts)) != "generate":
        return replace(facts, abilities=Abilities(task))

    async def answer(content: object, **extra: object) -> dict[str, Any]:
        chat = {"model": facts.model, "messages": [{"role": "user", "content": content}], "max_tokens": 1}
        return await _optional(upstream, "/v1/chat/completions", chat | extra)

    vision = bool(await answer([{"type": "image_url", "image_url": {"url": _WHITE_SQUARE}}]))
    facts = replace(facts, abilities=Abilities(vision=vision))
    if facts.server is not Server.VLLM:
        return facts
    ranked = await answer("Hi", priority=_PRIORITY_GAP)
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
    return replace(facts, queued_priority=_PRIORITY_GAP if ranked else None, advice=tuple(advice))


async def _of_sglang(upstream: Upstream, facts: Facts) -> Facts:
    flags = await _optional(upstream, "/server_info") or await _optional(upstream, "/get_server_info")
    model = await _optional(upstream, "/model_info") or await _optional(upstream, "/get_model_info")
    task: Any = "generate" if model.get("is_generation", True) else await _task(upstream, facts)
    priority, advice, default = None, [], flags.get("default_priority_value")
    # With no default it ranks a request that names no priority last, so ours would outrank direct traffic.
    if flags.get("enable_priority_scheduling") and default is not None:
        priority = default + (_PRIORITY_GAP if flags.get("schedule_low_priority_values_first") else -_PRIORITY_GAP)
    else:
        advice.append("Add --enable-priority-scheduling --default-priority-value 0.")
    if not flags.get("enable_cache_report"):
        advice.append("Add --enable-cache-report, for cached_tokens.")
    if flags.get("decode_log_interval", 40) > 10:
        advice.append("Add --decode-log-interval 10, so that its gauges show direct traffic sooner.")
    abilities = Abilities(task, bool(model.get("has_image_understanding")), bool(flags.get("reasoning_parser")))
    return replace(facts, abilities=abilities, queued_priority=priority, advice=tuple(advice))


async def _of_llama_cpp(upstream: Upstream, facts: Facts) -> Facts:
    props = await _optional(upstream, _routed("/props", facts))
    tools = props.get("chat_template_caps", {}).get("supports_tools", True)
    vision, reasoning = bool(props.get("modalities", {}).get("vision")), "</think>" in props.get("chat_template", "")
    advice = ["Use --batch-size 256 or less: a live request waits for the step that is under way."]
    if not tools:
        advice.append("Its chat template knows no tools, so they are refused. --chat-template-file gives it another.")
    if props.get("total_slots") == 1:
        advice.append("Add --parallel 4 or more, so that queued requests share their steps.")
    return replace(
        facts,
        context_length=props.get("default_generation_settings", {}).get("n_ctx", 0),
        abilities=Abilities(await _task(upstream, facts), vision, reasoning, tools),
        slots=props.get("total_slots"),
        advice=tuple(advice),
    )


async def _of_ollama(upstream: Upstream, facts: Facts) -> Facts:
    can = (await _optional(upstream, "/api/show", {"model": facts.model})).get("capabilities", ["completion", "tools"])
    loaded = [
        each for each in (await _optional(upstream, "/api/ps")).get("models") or () if each.get("name") == facts.model
    ]
    advice = (
        "Set OLLAMA_NUM_PARALLEL to 2 or more, or a direct request waits for a whole queued one.",
        "Ollama cuts a prompt that is too long, and does not say so. Set OLLAMA_CONTEXT_LENGTH to suit yours.",
    )
    abilities = Abilities(
        "embed" if "embedding" in can else "generate", "vision" in can, "thinking" in can, "tools" in can
    )
    return replace(
        facts, context_length=loaded[0].get("context_length", 0) if loaded else 0, abilities=abilities, advice=advice
    )
