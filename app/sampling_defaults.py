"""Fills in the sampling values that a request leaves unset."""

from dataclasses import replace
from typing import Any

from slackwater.core.models import Capabilities
from slackwater.core.requests import Forwarded, GenerateRequest, Sampling


def with_sampling_defaults(
    request: GenerateRequest, capabilities: Capabilities, *, from_model: bool
) -> GenerateRequest:
    """The request comes with its API's defaults. With `from_model`, the checkpoint's replace them.

    An attached server is sent only what the client set, and so uses its own. Workers AI's default temperature is the
    exception, unless `from_model` is given.
    """
    given, sampling = request.forwarded or Forwarded(), request.sampling
    if not from_model:
        if "temperature" in given.fields or sampling.temperature == Sampling().temperature:
            return request
        return replace(request, forwarded=replace(given, fields=given.fields | {"temperature": sampling.temperature}))
    unset: dict[str, Any] = {name: value for name, value in capabilities.sampling_defaults if name not in given.fields}
    if given.fields.get("top_p") == 0:  # That asks for greedy sampling, at any temperature.
        unset.pop("temperature", None)
    return replace(request, sampling=replace(sampling, **unset))
