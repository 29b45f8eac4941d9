"""The engine process: it loads one model, then schedules and computes until its worker goes away."""

import contextlib
import gc
import select
import socket
from typing import Any

import torch

from slackwater.core.errors import StartupError
from slackwater.core.models import BLOCK_TOKENS
from slackwater.engine.execution import calibration
from slackwater.engine.execution.encoder_runner import start_encoder
from slackwater.engine.execution.grammar import GrammarCompiler
from slackwater.engine.execution.model_runner import load_runner
from slackwater.engine.loop import EngineCore
from slackwater.engine.messages import Load, Loaded, Unframer, frame
from slackwater.engine.scheduling.block_manager import BlockManager
from slackwater.engine.scheduling.encoder_scheduler import EncoderLoad
from slackwater.engine.scheduling.scheduler import Scheduler
from slackwater.engine.scheduling.sequence import Sequence
from slackwater.engine.shared_state import SharedDeviceState


class SocketLink:
    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._sock.setblocking(True)
        self._unframer = Unframer()

    def receive(self, timeout_s: float | None) -> list[Any]:
        messages = []
        while select.select([self._sock], [], [], timeout_s)[0]:
            if not (data := self._sock.recv(1 << 18)):
                raise EOFError
            messages += self._unframer.feed(data)
            if messages:
                timeout_s = 0
        return messages

    def send(self, message: object) -> None:
        self._sock.sendall(frame(message))


def run(fd: int) -> None:
    with socket.socket(fileno=fd) as sock, contextlib.suppress(EOFError, ConnectionError), torch.inference_mode():
        link = SocketLink(sock)
        (load,) = link.receive(None)
        try:
            engine = start_encoder(load, link) if isinstance(load, EncoderLoad) else _start(load, link)
        except StartupError as error:
            link.send(error)
            return
        gc.freeze()
        while True:
            engine.turn()


def _start(load: Load, link: SocketLink) -> EngineCore:
    try:
        runner = load_runner(load)
        times = calibration.measure(runner, load.slots)
    except (torch.OutOfMemoryError, MemoryError):
        raise StartupError(
            f"The model {load.checkpoint.name} does not fit in memory: lower --kv-cache-mb or choose a smaller model."
        ) from None
    guides = GrammarCompiler(load.checkpoint)

    def prepare(sequence: Sequence) -> None:
        if sequence.grammar:
            sequence.guide = guides.guide(sequence.grammar)
        if sequence.pictures and runner.eyes:
            runner.eyes.cut(sequence)

    board = SharedDeviceState(load.board_dir, runner.device)
    board.take_seat()
    trained, kv_tokens = load.checkpoint.config.context_length, runner.blocks * BLOCK_TOKENS
    link.send(Loaded(runner.device, min(trained, load.context_length or trained, kv_tokens), kv_tokens, board.seat))
    return EngineCore(
        Scheduler(BlockManager(runner.blocks), times, load.slots), runner, link, board, runner.clock, prepare
    )
