"""Forwards `/tokenize` and `/detokenize` to an attached server, and has it count a chat's tokens."""

import msgspec

from slackwater.core.errors import Kind, RequestError
from slackwater.core.requests import GenerateRequest
from slackwater.protocol.common.field_errors import field_error
from slackwater.protocol.internal import TokenizerRequest
from slackwater.workers.backends.attached.fields import REFUSED, WITHHELD
from slackwater.workers.backends.attached.server_info import ServerInfo, ServerKind
from slackwater.workers.backends.attached.upstream import NotFound, ServerError, ServerUnavailable, Upstream
from slackwater.workers.backends.attached.wire import body_of

_PROMPT_FIELDS = ("messages", "tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message")


async def forward_tokenization(
    upstream: Upstream, info: ServerInfo, request: TokenizerRequest, timeout_s: float
) -> str:
    """Return the server's JSON as it was written."""
    fields = msgspec.json.decode(request.body, type=dict[str, msgspec.Raw])
    if refused := [name for name in fields if name in REFUSED and bytes(fields[name]) != b"null"]:
        raise field_error((refused[0],), "is not supported on a shared server; leave it out")
    body = {name: value for name, value in fields.items() if name not in WITHHELD} | {"model": info.model}
    try:
        if request.route == "count":
            return str(await _count_tokens(upstream, info, request.chat(), timeout_s))
        answer = (await upstream.read(request.route, body, timeout_s, headers=request.headers)).decode(errors="replace")
        msgspec.json.decode(answer, type=dict[str, msgspec.Raw])
    except NotFound:
        problem = f"This model runs on {info.kind}, which has no {request.route}; use the model's tokenizer yourself."
        raise RequestError(Kind.INVALID_REQUEST, problem, "model") from None
    except ServerUnavailable as error:  # The gateway then asks another replica.
        kind = Kind.NO_CAPACITY if error.status else Kind.ENGINE_DIED
        raise RequestError(kind, f"The model's server did not answer ({error}); try again.") from None
    except ServerError as error:
        raise RequestError(Kind.INTERNAL, f"The model's server failed on this request with {error}.") from None
    except (msgspec.DecodeError, RecursionError):
        raise RequestError(Kind.INTERNAL, f"The model's server answered {request.route} with no JSON object.") from None
    return answer


async def _count_tokens(upstream: Upstream, info: ServerInfo, request: GenerateRequest, timeout_s: float) -> int:
    """Only vLLM and llama.cpp render a chat without running it, and their counts may leave out an image's tokens."""
    if request.images or info.kind not in (ServerKind.VLLM, ServerKind.LLAMA_CPP):
        problem = f"This model runs on {info.kind}, which cannot count {'images' if request.images else 'a chat'}"
        raise RequestError(Kind.INVALID_REQUEST, f"{problem}; send a message with `max_tokens` 0 and read its usage.")
    body, model = body_of(request, info, {}), {"model": info.model}
    if info.kind is ServerKind.VLLM:
        body = {name: body[name] for name in _PROMPT_FIELDS if name in body}
    else:
        rendered = await upstream.json("/apply-template", body | model, timeout_s)
        body = {"content": rendered.get("prompt"), "add_special": True}
    tokens = (await upstream.json("/tokenize", body | model, timeout_s)).get("tokens")
    if not tokens or not isinstance(tokens, list):
        raise ServerError("an answer that has no tokens")
    return len(tokens)
