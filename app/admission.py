"""Checks that a model can serve a request, as far as that is known before a worker sees it."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from weakref import WeakValueDictionary

from anyio import CapacityLimiter, to_thread

from slackwater.app.forwarded_schemas import with_forwardable_schemas
from slackwater.app.sampling_defaults import with_sampling_defaults
from slackwater.core.addresses import AddressGuard
from slackwater.core.prompts import require_prompt
from slackwater.core.requests import EncodeRequest, Forwarded, GenerateRequest, Request
from slackwater.engine.frontend.schema_check import schema_problem
from slackwater.engine.frontend.schemas import arguments_schema
from slackwater.engine.frontend.tool_formats import constrained_tools
from slackwater.protocol.common.field_errors import FieldPath, field_error, printable
from slackwater.protocol.common.forwarding import check_size
from slackwater.protocol.common.generation import unsupported_error
from slackwater.protocol.common.images import is_data_url
from slackwater.store.types import Model

_TASK_HINTS = {
    "generate": "generates text; send a prompt or messages",
    "embed": "makes embeddings; send text to embed",
    "rerank": "scores texts against a query; send a query and texts",
}


@dataclass(frozen=True, slots=True)
class Admission:
    image_guard: AddressGuard | None
    """None when images are not fetched."""
    threads: CapacityLimiter
    model_sampling_defaults: bool = False
    _turns: WeakValueDictionary[str, asyncio.Lock] = field(default_factory=WeakValueDictionary)

    def admit(
        self, account: str, name: str, model: Model, request: Request, trace: Mapping[str, str], at: FieldPath = ()
    ) -> Request:
        """Check the request, and return it as the model's workers take it, with its alias's defaults applied.

        `name` is the model's name, an alias or a LoRA adapter. Checking a JSON schema blocks the thread.
        """
        if isinstance(request, GenerateRequest):
            request = with_sampling_defaults(request, model.capabilities, from_model=self.model_sampling_defaults)
        request = replace(request, forwarded=_forwarded(name, model, request.forwarded or Forwarded(), trace, at))
        task = model.capabilities.task
        if isinstance(request, EncodeRequest):
            if task == "embed" or not model.capabilities.known or (task == "rerank" and request.query is not None):
                if request.prompt_name and request.forwarded is None:  # An attached model's prompts are its server's.
                    require_prompt(request.prompt_name, model.capabilities.prompt_names)
                return replace(request, pooling=request.pooling or model.alias_pooling.get(name))
        elif task == "generate":
            self._check_images(name, model, request, at)
            if request.tools and not model.capabilities.tools:
                raise field_error(
                    (*at, "tools"), f"would be dropped by the server of `{printable(name)}`; use another model"
                )
            _check_schemas(account, request, at)
            return with_forwardable_schemas(account, request)
        raise field_error(at, f"does not suit `{printable(name)}`, which {_TASK_HINTS[task]}")

    async def admit_async(
        self, account: str, name: str, model: Model, request: Request, trace: Mapping[str, str]
    ) -> Request:
        """An account has one request's schemas checked at a time, so that it cannot take every thread or core."""
        if isinstance(request, GenerateRequest) and (request.schema is not None or request.tools):
            async with self._turns.setdefault(account, asyncio.Lock()):
                return await to_thread.run_sync(self.admit, account, name, model, request, trace, limiter=self.threads)
        return self.admit(account, name, model, request, trace)

    def _check_images(self, name: str, model: Model, request: GenerateRequest, at: FieldPath) -> None:
        for image in request.images:
            where = (*at, "messages", image.message, "content")
            if not model.capabilities.vision:
                raise field_error(
                    where, f"has an image_url, but `{printable(name)}` reads only text; use a vision model"
                )
            if is_data_url(image.url):
                continue
            if self.image_guard is None:
                raise field_error(
                    where, "has an image_url to fetch; send a data URL, or have the operator set --image-urls"
                )
            self.image_guard.check(image.url, trusted=False, param="image_url")


def _forwarded(name: str, model: Model, given: Forwarded, trace: Mapping[str, str], at: FieldPath) -> Forwarded | None:
    """None for the native engine. A model whose capabilities are not known is an attached server that is still down."""
    if not model.capabilities.attached and model.capabilities.known:
        if given.unsupported:
            raise unsupported_error(given.unsupported, at)
        return None
    check_size(given, at)
    return Forwarded(given.fields, given.unsupported, model.adapter(name), dict(trace))


def _check_schemas(account: str, request: GenerateRequest, at: FieldPath) -> None:
    enforced: dict[FieldPath, object] = {}
    if request.schema is not None:
        if request.echo and request.token_ids is not None:
            raise field_error((*at, "echo"), "cannot repeat token ids under a schema; send the prompt as text")
        enforced["response_format",] = request.schema
    enforced |= {("tools", index): arguments_schema(tool) for index, tool in constrained_tools(request).items()}
    for where, schema in enforced.items():
        if problem := schema_problem(schema, account):
            raise field_error(
                (*at, *where), f"has a schema that cannot be enforced ({printable(problem, 300)}); change that"
            )
