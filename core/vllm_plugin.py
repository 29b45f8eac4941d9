"""What a worker and Slackwater's scheduler plug-in for vLLM say to each other."""

from slackwater.core.requests import Tier

PRIORITIES = {Tier.FLEX: 848_000_001, Tier.BATCH: 848_000_002}
"""The plug-in knows queued requests by these values of `priority`. vLLM's own scheduler ranks them last."""
