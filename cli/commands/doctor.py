"""`slackwater doctor`: checks the services and devices that the settings name, and changes nothing."""

import asyncio
import os
import shutil
import ssl
import subprocess
import sys
from collections.abc import Iterator
from contextlib import aclosing, suppress
from typing import Literal, NamedTuple

import pynvml
import redis

from slackwater.cli.replicas import device_groups
from slackwater.cli.roles.prepare import require_decoder
from slackwater.cli.toolchain import missing_for_triton
from slackwater.core import vllm_plugin
from slackwater.core.attachments import Attachment, attachments
from slackwater.core.errors import RequestError, SlackwaterError
from slackwater.core.settings import FIRST_RUN_MODEL, Settings
from slackwater.engine.execution.driver import explain_unused_gpu
from slackwater.engine.models.checkpoint import check_files, read_config
from slackwater.engine.models.config import ModelConfig
from slackwater.engine.models.fit import require_fit
from slackwater.engine.models.parallel import Parallelism
from slackwater.protocol.common.capabilities import capability_names
from slackwater.store import Store
from slackwater.store.redis_url import RedisAddress
from slackwater.workers.backends.attached.discovery import discover
from slackwater.workers.backends.attached.host import HostProbe
from slackwater.workers.backends.attached.plugin import Plugin
from slackwater.workers.backends.attached.server_info import ServerInfo, ServerKind
from slackwater.workers.backends.attached.upstream import ServerError, ServerUnavailable, Upstream

# The device is opened in a separate process, as the engine opens it.
_OPEN_DEVICE = """import sys
from slackwater.engine.execution.devices import open_device
device = open_device(sys.argv[1])
print(device.kind, device.label + (f", {device.product}" if device.product else ""))"""


class Finding(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]
    text: str


def doctor(settings: Settings) -> None:
    checks = {"Store": _store(settings), "Redis": _redis(settings), "Device": _devices(settings), "NVML": _nvml()}
    checks |= {f"Model {name}": _model(name, settings) for name in settings.model if name != FIRST_RUN_MODEL}
    checks |= {f"On-demand model {name}": _model(name, settings) for name in settings.on_demand}
    checks |= {f"{each.name} at {each.root}": _attached(each, settings) for each in attachments(settings)}
    failures = 0
    for title, findings in checks.items():
        print(title)
        for verdict, text in _or_failure(findings):
            print(f"  {verdict:4}  {text}", flush=True)
            failures += verdict == "FAIL"
    if failures:
        raise SlackwaterError(f"{failures} of these checks failed.")


def _or_failure(findings: Iterator[Finding]) -> Iterator[Finding]:
    try:
        yield from findings
    except SlackwaterError as error:
        yield Finding("FAIL", str(error))


def _store(settings: Settings) -> Iterator[Finding]:
    with Store(settings.store_url) as store, store.database.explain_errors("read"):
        file = store.database.file
        if file and not file.exists():
            folder = next(each for each in file.absolute().parents if each.exists())
            if not os.access(folder, os.W_OK):
                raise SlackwaterError(f"{folder} cannot be written; choose another --data-dir.")
            yield Finding("ok", f"SQLite will be created in {file.parent}.")
            free: int | None = shutil.disk_usage(folder).free
        else:
            schema, free = store.schema(), store.database.free_bytes()
            yield Finding("ok", "SQLite answers." if file else "PostgreSQL answers.")
            if schema.found is None:
                yield Finding("note", "It holds no keys or batches, so the next start begins a new installation.")
            elif schema.found != schema.newest:
                yield Finding("note", f"The next start upgrades its schema from {schema.found} to {schema.newest}.")
    if free is not None and free < settings.min_free_mb << 20:
        yield Finding("FAIL", f"Its disk has {free >> 20:,} MB free, under --min-free-mb, so submits are refused.")


def _redis(settings: Settings) -> Iterator[Finding]:
    if settings.redis_url is None:
        yield Finding("ok", "No Redis is set. One machine needs none; a fleet shares its rate limits through one.")
        return
    address = RedisAddress.parse(settings.redis_url)
    try:
        with address.client(socket_timeout=5, socket_connect_timeout=5) as client:
            client.ping()
    except redis.RedisError as error:
        untrusted = isinstance(error.__context__, ssl.SSLCertVerificationError)
        fix = "use the certificate's host name, and name its CA with ?ssl_ca_certs=FILE" if untrusted else None
        raise SlackwaterError(f"It does not answer ({str(error).rstrip('.')}); {fix or 'check --redis-url'}.") from None
    yield Finding("ok", "It answers.")
    if address.tls and not address.verifies_server:
        yield Finding("note", "The URL turns a check of its certificate off, so an impostor would get the password.")


def _devices(settings: Settings) -> Iterator[Finding]:
    if not (settings.model or settings.on_demand):
        yield Finding("ok", "Every model is attached, so none is needed here.")
        return
    on_gpu = False
    for name in dict.fromkeys(name for group in device_groups(settings) for name in group):
        done = subprocess.run([sys.executable, "-c", _OPEN_DEVICE, name], capture_output=True, text=True)
        kind, _, label = done.stdout.strip().partition(" ")
        on_gpu |= kind == "cuda"
        if done.returncode:
            yield Finding("FAIL", done.stderr.strip().rpartition("\n")[2].rpartition("StartupError: ")[2])
        elif kind == "cpu" and name != "cpu" and (cause := explain_unused_gpu()):
            yield Finding("FAIL", f"Models will run on the CPU, because {cause} To choose the CPU, add --device cpu.")
        else:
            yield Finding("ok", f"Models will run on {label}, where a live request waits for one operation.")
    if on_gpu and settings.gpu_kernels != "reference":
        yield from _triton()


def _triton() -> Iterator[Finding]:
    if not (missing := missing_for_triton()):
        yield Finding("ok", "Triton has the C compiler and Python's headers that it needs.")
    for each in missing:
        yield Finding("FAIL", f"Triton cannot build its launcher, so decoders will run many times slower. {each}")


def _model(name: str, settings: Settings) -> Iterator[Finding]:
    device = "cuda" if settings.devices else settings.device
    if (config := read_config(name, settings.quantize)) is None:
        require_decoder(settings)
        yield Finding("ok", "It is an encoder of a supported kind.")
    else:
        yield from _decoder(name, config, device, settings)
    check_files(name, device)
    yield Finding("ok", "It has a tokenizer and weights in forms that are supported.")


def _decoder(name: str, config: ModelConfig, device: str, settings: Settings) -> Iterator[Finding]:
    stored = config.quantization.dtype if config.quantization else config.dtype
    yield Finding(
        "ok", f"{config.architecture} is supported: {config.parameters / 1e9:,.1f} billion parameters in {stored}."
    )
    ranks = settings.tensor_parallel
    weight_bytes, available = require_fit(name, config, device, Parallelism.of(settings))
    needed = f"On each of {ranks} ranks, its weights take" if ranks > 1 else "Its weights take"
    needed += f" {weight_bytes / 1e9:,.1f} GB"
    if available is None:
        yield Finding("note", f"{needed}. The GPU's memory could not be read.")
    else:
        yield Finding("ok", f"{needed} of the {available / 1e9:,.1f} GB available.")


def _nvml() -> Iterator[Finding]:
    try:
        pynvml.nvmlInit()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        yield Finding("note", f"Not available ({error}). It is needed only to yield a GPU to other programs.")
        return
    for index, handle in enumerate(handles):
        try:
            yield Finding("ok", f"GPU {index} is {pynvml.nvmlDeviceGetUtilizationRates(handle).gpu}% busy.")
        except pynvml.NVMLError as error:
            yield Finding("note", f"GPU {index} gives no load ({error}), so it is not yielded to other programs.")


def _attached(attachment: Attachment, settings: Settings) -> Iterator[Finding]:
    info, has_plugin, version = asyncio.run(_info(attachment, settings.hang_s))
    context = f", {info.context_length:,} tokens of context" if info.context_length else ""
    yield Finding("ok", f"{info.kind} with {info.model}{context}: {', '.join(capability_names(info.capabilities))}.")
    yield Finding("ok", "Nothing accepted is lost, and no device idles while work waits.")
    if has_plugin:
        yield Finding("ok", "The scheduler plug-in is on: all live traffic goes first, and nothing is aborted.")
    else:
        yield from _without_plugin(info, version)
    if not info.takes_cache_salt:
        yield Finding("note", "It takes no cache salt, so all accounts share its prefix cache.")
    device = HostProbe(attachment, settings, os.getpid(), lambda: 0.0).device
    if device.kind == "remote":
        yield Finding("note", "Other programs on its device are not seen. On its GPU's host, add --device cuda:N.")
    else:
        yield Finding("ok", f"Queued work also yields {device.label} to other programs.")
    yield from (Finding("note", advice) for advice in info.advice if not (has_plugin and "-policy priority" in advice))


def _without_plugin(info: ServerInfo, version: str) -> Iterator[Finding]:
    yield Finding("ok", "Live traffic through Slackwater aborts queued work, and waits for the step under way.")
    if info.has_metrics:
        yield Finding("ok", "Live traffic that goes straight to it is seen in its gauges, a moment late.")
    else:
        yield Finding("note", "Live traffic that goes straight to it is noticed only if it slows our own tokens.")
    if info.capabilities.task == "generate" and not info.can_resume:
        yield Finding("note", "A queued request that is stopped starts again, because it cannot be continued here.")
    if info.kind is ServerKind.VLLM and info.capabilities.task == "generate":
        if vllm_plugin.is_tested(version):
            fix = f"Add --scheduler-cls {vllm_plugin.SCHEDULER_CLS}; if it has that flag, its log says why."
        else:
            fix = f"It supports vLLM {' and '.join(vllm_plugin.TESTED_VERSIONS)}, and this is {version}."
        yield Finding("note", f"The scheduler plug-in is off. {fix}")


async def _info(attachment: Attachment, timeout_s: float) -> tuple[ServerInfo, bool, str]:
    """What the server is, whether it has the plug-in, and vLLM's version."""
    async with aclosing(Upstream(attachment)) as upstream:
        try:
            info, version = await discover(upstream, attachment), "unknown"
            if info.kind is ServerKind.VLLM:
                with suppress(RequestError, ServerError):
                    version = str((await upstream.json("/version")).get("version", version))[:40]
            return info, await Plugin.find(upstream, info, timeout_s) is not None, version
        except ServerUnavailable as outage:
            fix = "check --attach-key" if outage.status in (401, 403) else "start it, or check the URL"
            raise SlackwaterError(f"It does not answer ({outage}); {fix}.") from None
