"""Whether a model can answer a request, as far as that is known before a worker sees it."""

from dataclasses import dataclass, replace

from anyio import CapacityLimiter, to_thread

from slackwater.core.addresses import AddressGuard
from slackwater.core.requests import EncodeRequest, GenerateRequest, Request
from slackwater.engine.schemas import schema_problem
from slackwater.protocol.images import is_data_url
from slackwater.protocol.reading import Path, printable, refusal
from slackwater.store.types import Model

_TAKES = {
    "generate": "generates text; send a prompt or messages",
    "embed": "makes embeddings; send text to embed",
    "rerank": "scores texts against a query; send a query and texts",
}


@dataclass(frozen=True, slots=True)
class Admission:
    image_guard: AddressGuard | None
    """None when images are not fetched."""
    threads: CapacityLimiter

    def admit(self, name: str, model: Model, request: Request, at: Path = ()) -> Request:
        """The request as it will run. `name` is the model or an alias. Checking a schema blocks."""
        task = model.abilities.task
        if isinstance(request, EncodeRequest):
            if task == "embed" or not model.abilities.known or (task == "rerank" and request.query is not None):
                return replace(request, pooling=request.pooling or model.alias_pooling.get(name))
        elif task == "generate":
            self._check_images(name, model, request, at)
            if request.tools and not model.abilities.tools:
                raise refusal(
                    (*at, "tools"), f"would be dropped by the server of `{printable(name)}`; use another model"
                )
            _check_schemas(request, at)
            return request
        raise refusal(at, f"does not suit `{printable(name)}`, which {_TAKES[task]}")

    async def admit_async(self, name: str, model: Model, request: Request) -> Request:
        if isinstance(request, GenerateRequest) and (request.schema is not None or request.tools):
            return await to_thread.run_sync(self.admit, name, model, request, limiter=self.threads)
        return self.admit(name, model, request)

    def _check_images(self, name: str, model: Model, request: GenerateRequest, at: Path) -> None:
        for image in request.images:
            where = (*at, "messages", image.message, "content")
            if not model.abilities.vision:
                raise refusal(where, f"has an image_url, but `{printable(name)}` reads only text; use a vision model")
            if is_data_url(image.url):
                continue
            if self.image_guard is None:
                raise refusal(
                    where, "has an image_url to fetch; send a data URL, or have the operator set --image-urls"
                )
            self.image_guard.check(image.url, trusted=False, param="image_url")


def _check_schemas(request: GenerateRequest, at: Path) -> None:
    enforced: list[tuple[Path, object]] = [] if request.schema is None else [(("response_format",), request.schema)]
    if (tools := request.tools) and (tools.required or enforced):
        enforced += [(("tools", tools.offered.index(tool)), tool.parameters) for tool in tools.allowed]
    for where, schema in enforced:
        if problem := schema_problem(schema):
            raise refusal(
                (*at, *where), f"has a schema that cannot be enforced ({printable(problem, 300)}); change that"
            )
