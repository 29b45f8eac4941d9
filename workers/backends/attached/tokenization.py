"""Forwards `/tokenize` and `/detokenize` to an attached server."""

import msgspec

from slackwater.core.errors import Kind, RequestError
from slackwater.protocol.common.field_errors import field_error
from slackwater.protocol.internal import TokenizerRequest
from slackwater.workers.backends.attached.fields import REFUSED, WITHHELD
from slackwater.workers.backends.attached.server_info import ServerInfo
from slackwater.workers.backends.attached.upstream import NotFound, ServerError, ServerUnavailable, Upstream


async def forward_tokenization(
    upstream: Upstream, info: ServerInfo, request: TokenizerRequest, timeout_s: float
) -> str:
    """Return the server's JSON as it was written."""
    fields = msgspec.json.decode(request.body, type=dict[str, msgspec.Raw])
    if refused := [name for name in fields if name in REFUSED and bytes(fields[name]) != b"null"]:
        raise field_error((refused[0],), "is not supported on a shared server; leave it out")
    body = {name: value for name, value in fields.items() if name not in WITHHELD} | {"model": info.model}
    try:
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
