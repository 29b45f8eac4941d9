"""What a worker and Slackwater's scheduler plug-in for vLLM say to each other.

vLLM gives a scheduler no route of its own, so the worker sends a *control request*: a completion that has
`CONTROL_PRIORITY`, and the controls in `vllm_xargs`. The plug-in computes nothing for it, and puts its status in the
answer's `stop_reason`. The two ends may be different releases, so each ignores the fields that it does not know.
"""

import json
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, TypeVar

from slackwater.core.activity import TargetEstimate
from slackwater.core.models import Controls
from slackwater.core.requests import Tier

T = TypeVar("T", Controls, "PluginStatus")

SCHEDULER_CLS = "slackwater.engine.vllm_plugin.Scheduler"
TESTED_VERSIONS = ("0.31", "0.32")
PRIORITIES = {Tier.FLEX: 848_000_001, Tier.BATCH: 848_000_002}
"""The plug-in knows queued requests by these values of `priority`. vLLM's own scheduler ranks them last."""
CONTROL_PRIORITY = -848_000_000
CONTROLS_FIELD = "slackwater_controls"


@dataclass(frozen=True, slots=True)
class PluginStatus:
    slots: int
    """vLLM's `--max-num-seqs`."""
    sync_s: float
    """The time that steps have spent on live work since vLLM started."""
    queued_s: float
    target_estimates: tuple[TargetEstimate, ...] = ()


def is_tested(vllm_version: str) -> bool:
    return ".".join(vllm_version.split(".")[:2]) in TESTED_VERSIONS


def encode(message: Controls | PluginStatus) -> str:
    """A model's hours are left out: outside them, the worker sends a pause."""
    return json.dumps({name: value for name, value in asdict(message).items() if name not in ("hours", "time_zone")})


def decode_controls(text: Any) -> Controls:
    """Raises `ValueError` for anything that `encode` did not write."""
    return _decode(Controls, text)


def decode_status(text: Any) -> PluginStatus:
    """Raises `ValueError` for anything that `encode` did not write."""
    status = _decode(PluginStatus, text)
    try:
        estimates = tuple(TargetEstimate(float(ms), float(rate)) for ms, rate in status.target_estimates)
    except TypeError:
        raise ValueError("not a list of estimates") from None
    return replace(status, target_estimates=estimates)


def _decode(kind: type[T], text: Any) -> T:
    try:
        given = json.loads(text)
        known = {each: given[each.name] for each in fields(kind) if each.name in given}
        for each, value in known.items():
            if each.name != "target_estimates" and not (value is each.default or 0 <= value < 1e12):
                raise ValueError(f"{each.name} is out of range")
        return kind(**{each.name: value for each, value in known.items()})
    except (TypeError, RecursionError):
        raise ValueError(f"not a {kind.__name__}") from None
