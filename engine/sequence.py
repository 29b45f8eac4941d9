"""`Sequence` under the name that release 73b6fa9 documented."""

from slackwater.engine.scheduling.sequence import Sequence

__all__ = ["Sequence"]
