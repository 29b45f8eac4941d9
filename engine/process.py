"""The engine process: it loads one model, then schedules and computes until its worker goes away."""

import contextlib
import gc
import logging
import select
import socket
from pathlib import Path
from typing import Any

import torch

from slackwater.core.errors import StartupError
from slackwater.core.models import BLOCK_TOKENS, Device
from slackwater.engine.config import EncoderEngineConfig, EngineConfig
from slackwater.engine.execution import calibration
from slackwater.engine.execution.devices import free_bytes, open_device
from slackwater.engine.execution.distributed.heartbeat import RankMonitor
from slackwater.engine.execution.encoder_runner import EncoderRunner
from slackwater.engine.execution.grammar import GRAMMAR_MB, GrammarPool
from slackwater.engine.execution.limits import smallest_efficient
from slackwater.engine.execution.loading import load_runner
from slackwater.engine.execution.memory import WORKING_BYTES
from slackwater.engine.execution.staging_buffer import StagingBuffer
from slackwater.engine.execution.uniproc_executor import UniProcExecutor
from slackwater.engine.framing import FrameDecoder, frame
from slackwater.engine.frontend.grammar_worker import GrammarWorker
from slackwater.engine.frontend.sandbox import ForkServer
from slackwater.engine.kv_connector import KVConnector
from slackwater.engine.loop import EngineCore
from slackwater.engine.messages import EngineReady, StagingLayout
from slackwater.engine.scheduling.block_manager import BlockManager
from slackwater.engine.scheduling.encoder_scheduler import EncoderScheduler
from slackwater.engine.scheduling.scheduler import Scheduler
from slackwater.engine.shared_state import SharedDeviceState

log = logging.getLogger(__name__)


class SocketLink:
    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._sock.setblocking(True)
        self._decoder = FrameDecoder()

    def receive(self, timeout_s: float | None) -> list[Any]:
        messages = []
        while select.select([self._sock], [], [], timeout_s)[0]:
            if not (data := self._sock.recv(1 << 18)):
                raise EOFError
            messages += self._decoder.feed(data)
            if messages:
                timeout_s = 0
        return messages

    def send(self, message: object) -> None:
        self._sock.sendall(frame(message))


def run(fd: int, monitor: RankMonitor | None = None) -> None:
    with socket.socket(fileno=fd) as sock, contextlib.suppress(EOFError, ConnectionError), torch.inference_mode():
        link = SocketLink(sock)
        (config,) = link.receive(None)
        try:
            is_decoder = isinstance(config, EngineConfig)
            engine = _start_decoder(config, link, monitor) if is_decoder else _start_encoder(config, link)
        except StartupError as error:
            link.send(error)
            return
        gc.freeze()
        while True:
            engine.step()


def _start_decoder(config: EngineConfig, link: SocketLink, monitor: RankMonitor | None) -> EngineCore:
    checkpoint = config.checkpoint
    vocabulary = checkpoint.tokenizer_file, checkpoint.vocab_size, checkpoint.eos_token_ids
    grammars = GrammarPool(ForkServer(GRAMMAR_MB << 20, GrammarWorker, *vocabulary))
    try:
        runner = load_runner(config, monitor)
        cost_model = calibration.measure(runner, runner.limits.slots)
        staging = StagingBuffer(runner) if config.kv_transfer else None
    except (torch.OutOfMemoryError, MemoryError):
        raise StartupError(
            f"The model {checkpoint.name} does not fit in memory: lower --kv-cache-mb or choose a smaller model."
        ) from None
    trained, kv_tokens = checkpoint.config.context_length, runner.blocks * BLOCK_TOKENS
    context_length = min(trained, config.context_length or trained, kv_tokens)
    limits = smallest_efficient(config, runner.limits, cost_model) if runner.device.kind == "cuda" else runner.limits
    if runner.device.kind == "cuda":
        message = "%s runs with %d slots, %d tokens a step, and CUDA graphs for up to %d."
        log.info(message, checkpoint.name, limits.slots, limits.step_tokens, cost_model.graph_tokens)
    blocks = BlockManager(runner.blocks)
    scheduler = Scheduler(blocks, cost_model.up_to(limits.step_tokens), limits.slots, grammars.has_mask)
    grammars.sync_accounts = lambda: {sequence.account for sequence in scheduler.sync}
    grammars.model_on_cpu = runner.device.kind == "cpu"
    ranks, layout = runner.ranks.labels, staging.layout if staging else None
    return EngineCore(
        scheduler,
        runner.local_executor(),
        link,
        _announce(link, config.shared_state_dir, runner.device, context_length, kv_tokens, ranks, layout, limits.slots),
        lambda request: runner.vision_encoder.preprocess(request) if runner.vision_encoder else [],
        grammars,
        lambda: runner.ranks.free_bytes(runner.device) >= runner.working_bytes,
        KVConnector(scheduler, staging, link.send) if staging else None,
    )


def _start_encoder(config: EncoderEngineConfig, link: SocketLink) -> EngineCore:
    device = open_device(config.device)
    torch.set_num_threads(config.threads or torch.get_num_threads())
    runner = EncoderRunner(config.checkpoint, device)
    return EngineCore(
        EncoderScheduler(runner.max_step_tokens),
        UniProcExecutor(runner),
        link,
        _announce(link, config.shared_state_dir, device, config.context_length, kv_tokens=0),
        memory_is_free=lambda: free_bytes(device) >= WORKING_BYTES,
    )


def _announce(
    link: SocketLink,
    folder: Path,
    device: Device,
    context_length: int,
    kv_tokens: int,
    ranks: tuple[str, ...] = (),
    staging: StagingLayout | None = None,
    slots: int | None = None,
) -> SharedDeviceState:
    """Tell the other engines of the device, and then the worker, that this engine is ready."""
    shared_state = SharedDeviceState(folder, device)
    shared_state.register()
    link.send(EngineReady(device, context_length, kv_tokens, shared_state.engine_index, ranks, staging, slots))
    return shared_state
