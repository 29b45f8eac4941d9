"""Downloads and checks one on-demand model for the loader, which meanwhile goes on with the others."""

import pickle

from slackwater.cli.child import SendToParent
from slackwater.cli.on_demand.checks import fetch_on_demand, served_info
from slackwater.cli.roles import Downloaded
from slackwater.core.settings import Settings


def run(report: SendToParent, settings: Settings, model: str, memory_share: float | None) -> None:
    checkpoint = fetch_on_demand(settings, model, memory_share)
    report(Downloaded(served_info(checkpoint, settings), pickle.dumps(checkpoint)))
