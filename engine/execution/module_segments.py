"""Cuts the forward pass of one of transformers' models into segments, one before each linear layer.

Those models are plain functions that cannot stop halfway, so each call runs in a greenlet that a hook suspends.
"""

from collections.abc import Callable

import greenlet
import torch

from slackwater.engine.execution.forward_pass import BoundSegment


class ModuleSegments:
    def __init__(self, module: torch.nn.Module) -> None:
        linears = [each for each in module.modules() if isinstance(each, torch.nn.Linear)]
        for linear in linears:
            linear.register_forward_pre_hook(_suspend)
        self._cuts = len(linears)

    def of(self, call: Callable[[], None]) -> list[BoundSegment]:
        """The segments of `call`, which runs the module once."""
        running = greenlet.greenlet(call)

        def resume() -> None:
            if not running.dead:  # A call may skip some of the module's layers.
                running.switch()

        def finish() -> None:
            while not running.dead:
                running.switch()

        return [*[resume] * self._cuts, finish]


def _suspend(*_: object) -> None:
    if parent := greenlet.getcurrent().parent:
        parent.switch()
