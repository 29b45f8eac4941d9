"""Finds a rank that has died or stopped."""

from typing import Protocol


class RankGate(Protocol):
    """What the worker's gate needs from the ranks."""
