"""Workers AI's model search and schemas."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response

from slackwater.app.http_io import Caller, json_response
from slackwater.app.openapi import route_spec
from slackwater.protocol.common.errors import ErrorEnvelope
from slackwater.protocol.common.field_errors import field_error
from slackwater.protocol.workers_ai.embeddings import EncodeInput, EncodeOutput
from slackwater.protocol.workers_ai.models import ModelSchemas, PageInfo, SearchPage, search_entry
from slackwater.protocol.workers_ai.run import Envelope, RunInput, RunOutput

router = APIRouter(prefix="/models", tags=["Workers AI"])
binding = APIRouter(include_in_schema=False)


@binding.get("/ai-api/models/search")
@router.get("/search", openapi_extra=route_spec(SearchPage, ErrorEnvelope))
async def search_models(
    request: Request,
    search: Annotated[str, Query(description="Part of a name or description.")] = "",
    task: str = "",
    author: Annotated[str, Query(description="A part of the name before a slash, such as `meta`.")] = "",
    source: int | None = None,
    page: Annotated[int, Query(ge=1, le=1_000_000)] = 1,
    per_page: Annotated[int, Query(ge=1, le=1_000_000)] = 100,
) -> Response:
    """A page past the last is empty, which is how the SDKs know to stop."""
    if request.query_params.get("format"):
        raise field_error(("format",), "is not supported; leave it out")
    caller = Caller.of(request)
    await caller.gateway.directory.refresh()
    entries = (
        search_entry(name, model.name, model.context_length, model.created_at, model.capabilities)
        for name, model in caller.gateway.directory.models_for(caller.key).items()
    )
    found = [
        entry
        for entry in entries
        if (search.lower() in entry.name.lower() or search.lower() in entry.description.lower())
        and task.lower().replace("-", " ") in ("", entry.task.name.lower())
        and author.lower() in ("", *entry.name.lower().split("/")[:-1])
        and source in (None, entry.source)
    ]
    shown = found[(page - 1) * per_page : page * per_page]
    return json_response(SearchPage(shown, result_info=PageInfo(page, per_page, len(shown), len(found))))


@router.get("/schema", openapi_extra=route_spec(Envelope[ModelSchemas], ErrorEnvelope))
async def get_model_schema(request: Request, model: str) -> Response:
    """JSON schemas of a model's input and output."""
    generates = (await Caller.of(request).model(model)).capabilities.task == "generate"
    input_type, output_type = (RunInput, RunOutput) if generates else (EncodeInput, EncodeOutput)
    return json_response(Envelope(ModelSchemas(input_type.model_json_schema(), msgspec.json.schema(output_type))))
