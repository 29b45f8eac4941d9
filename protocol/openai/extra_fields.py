"""Adds the fields of an attached server's answer that Slackwater does not know to a completion or to a chunk."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import UNSET, Struct

from slackwater.core.extra_fields import ExtraFields, Fields, add_usage


def with_extra_fields(completion: Any, extras: Sequence[ExtraFields | None]) -> Any:
    """`extras` has one entry for each of the completion's choices. With none set, the completion is left as it is."""
    if not any(extras):
        return completion
    whole = _as_dict(completion)
    whole["choices"] = [_choice(choice, extra) for choice, extra in zip(completion.choices, extras, strict=True)]
    if isinstance(completion.usage, Struct):
        whole["usage"] = with_usage_details(completion.usage, extras)
    for extra in filter(None, extras):
        for name, value in extra.response.items():
            whole.setdefault(name, value)
    return whole


def with_usage_details(usage: Any, extras: Iterable[ExtraFields | None]) -> Any:
    details: Fields = {}
    for extra in filter(None, extras):
        details = add_usage(details, extra.usage)
    if not details:
        return usage
    whole = _as_dict(usage)
    if isinstance(of_prompt := details.pop("prompt_tokens_details", None), dict):
        whole["prompt_tokens_details"] = of_prompt | _as_dict(usage.prompt_tokens_details)
    return details | whole


def _choice(choice: Struct, extra: ExtraFields | None) -> object:
    if not extra:
        return choice
    whole = _as_dict(choice) | extra.choice
    for name in ("message", "delta"):
        if extra.message and name in choice.__struct_fields__:
            whole[name] = _as_dict(getattr(choice, name)) | extra.message
    return whole


def _as_dict(struct: Struct) -> Fields:
    config = struct.__struct_config__
    tag = {config.tag_field: config.tag} if config.tag_field else {}
    return tag | {name: value for name in struct.__struct_fields__ if (value := getattr(struct, name)) is not UNSET}
