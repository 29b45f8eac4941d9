"""Readies the store and the models, then exits, so that the supervisor never holds the libraries that this takes."""

import logging
import pickle
from dataclasses import replace

from slackwater.cli.child import SendToParent
from slackwater.cli.keys import ensure_admin_key
from slackwater.cli.roles import Prepared
from slackwater.core.addresses import AddressGuard
from slackwater.core.errors import StartupError
from slackwater.core.models import Capabilities, ModelInfo
from slackwater.core.settings import Settings
from slackwater.engine.models.checkpoint import Checkpoint, fetch_any, read_config
from slackwater.engine.models.encoder_checkpoint import EncoderCheckpoint
from slackwater.engine.models.parallel import Parallelism
from slackwater.store import Store

log = logging.getLogger(__name__)


def run(report: SendToParent, settings: Settings, whole: bool) -> None:
    """`whole` is for `serve`, which is all of an installation. A fleet's worker touches only its own models."""
    # Whatever can be refused at once is refused before a long download.
    AddressGuard(settings.webhook_allow)
    aliases, pooling = _aliases(settings)
    if settings.node_rank:
        return report(_prepared(None, _fetch(settings)))
    with Store.open(settings) as store:
        checkpoints = _fetch(settings)
        if settings.role != "both" and all(each.info.capabilities.task != "generate" for each in checkpoints.values()):
            raise StartupError(f"--role {settings.role} needs a model that generates text; an encoder has no KV cache.")
        for checkpoint in checkpoints.values():
            longest = checkpoint.info.context_length
            store.catalogue.register(
                replace(checkpoint.info, context_length=min(longest, settings.context_length or longest))
            )
        # A server that is down now must not stop submits. Its worker states the facts once it answers.
        for name in set(settings.served) - {model.name for model in store.catalogue.models()}:
            store.catalogue.register(
                ModelInfo(name, settings.context_length or 0, Capabilities(vision=True, known=False))
            )
        if whole or aliases:
            store.catalogue.set_aliases(aliases, of=None if whole else settings.served, pooling=pooling)
        if admin_key := ensure_admin_key(settings) if whole else None:
            store.keys.set_admin(admin_key)
    report(_prepared(admin_key, checkpoints))


def _fetch(settings: Settings) -> dict[str, Checkpoint | EncoderCheckpoint]:
    device, parallelism = "cuda" if settings.devices else settings.device, Parallelism.of(settings)
    if parallelism.ranks > 1 and not any(map(read_config, settings.model)):
        raise StartupError("--tensor-parallel divides decoders, and an encoder runs on one device: leave it out.")
    return {
        given: fetch_any(given, device=device, quantize=settings.quantize, parallelism=parallelism)
        for given in settings.model
    }


def _prepared(admin_key: str | None, checkpoints: dict[str, Checkpoint | EncoderCheckpoint]) -> Prepared:
    if checkpoints:
        log.info("Loading %s. The first start also compiles kernels, which can take a minute.", ", ".join(checkpoints))
    pickled = {name: pickle.dumps(checkpoint) for name, checkpoint in checkpoints.items()}
    return Prepared(admin_key, pickled, {name: each.info.capabilities.task for name, each in checkpoints.items()})


def _aliases(settings: Settings) -> tuple[dict[str, str], dict[str, str]]:
    """Each one's model, and the pooling of those that have one."""
    aliases: dict[str, str] = {}
    pooling = {}
    for entry in settings.alias:
        alias, _, target = entry.partition("=")
        if alias in aliases or alias in settings.served:
            raise StartupError(f"The alias {alias} is already the name of a model or of another alias.")
        aliases[alias], has_pooling, pooling[alias] = target.partition("?pooling=")
        if has_pooling and pooling[alias] not in ("mean", "cls"):
            raise StartupError(f"The pooling of the alias {alias} must be mean or cls.")
    return aliases, {alias: way for alias, way in pooling.items() if way}
