"""The report's parts, most important first. It imports no torch, so that `--help` is quick."""

from collections.abc import Collection
from typing import NamedTuple


class Part(NamedTuple):
    name: str
    budget_s: float
    """The time that it is expected to take on an H100."""
    needs: str | None = None
    http: bool = False
    is_check: bool = False
    """A missed target fails the report."""


# The HTTP parts come before this process first uses the device, so that the server has the device to itself.
PARTS = [
    Part("start", 80, http=True),
    Part("stream", 10, "start", http=True),
    Part("bulk", 40, "start", http=True),
    Part("steady", 95, "start", http=True),
    Part("sampling", 50, "start", http=True),
    Part("fp8", 75, http=True),
    Part("attention", 25),
    Part("parity", 100, is_check=True),
    Part("latent", 15),
    Part("speed", 100),
    Part("gate", 30, "speed", is_check=True),
    Part("coserving", 150, "speed"),
    Part("qwen3_moe", 90),
    Part("glm4_moe_lite", 70),
]


def chosen(names: Collection[str]) -> list[Part]:
    """The parts of these names and those that they need, or all if there is no name."""
    needed = {part.needs for part in PARTS if part.name in names}
    return [part for part in PARTS if not names or part.name in names or part.name in needed]
