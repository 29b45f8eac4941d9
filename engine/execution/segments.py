"""Runs one of transformers' models as a generator that yields before each matrix product, so that it can give way."""

from collections.abc import Callable, Generator
from typing import TypeVar

import greenlet
import torch

T = TypeVar("T")


def make_pausable(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(_pause)


def in_pieces(call: Callable[[], T]) -> Generator[None, None, T]:
    running = greenlet.greenlet(call)
    result: T = running.switch()
    while not running.dead:
        yield
        result = running.switch()
    return result


def _pause(*_: object) -> None:
    if parent := greenlet.getcurrent().parent:
        parent.switch()
