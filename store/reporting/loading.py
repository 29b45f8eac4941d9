"""Why an on-demand model's batches wait while it has no worker."""

import shlex
from collections.abc import Sequence

from slackwater.core.holds import Hold
from slackwater.core.on_demand import LoadState, OnDemandDevice, best_status


def loading_hold(model: str, devices: Sequence[OnDemandDevice]) -> Hold | None:
    """None if no loader offers the model."""
    if (status := best_status(devices, model)) is None:
        return None
    if status.state is LoadState.FAILED:
        # The cause may name the server's files, and any account can read a hold.
        remedy = "It is tried again by itself. An operator can see the cause with: slackwater models list"
        return Hold("no_worker", f"{model} failed to load.", remedy, status.since)
    if status.state is LoadState.DOWNLOADING:
        return Hold("loading", f"{model} is being downloaded.", "It loads once the download has ended.", status.since)
    holders = {device.holder for device in devices if model in device.models}
    if model in holders or None in holders:
        remedy = (
            f"It starts by itself. To keep the model loaded, an operator can give it as --model {shlex.quote(model)}"
        )
        until = status.since + status.load_s if status.state is LoadState.LOADING and status.load_s else None
        return Hold("loading", f"{model} is loading.", remedy, status.since, until)
    remedy = f"It starts by itself. An operator can add a device: slackwater worker --on-demand {shlex.quote(model)}"
    return Hold("loading", f"{model} is waiting for its turn on a device that another model has.", remedy, status.since)
