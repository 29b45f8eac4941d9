"""Readies the store and the models, then exits, so that the supervisor never holds the libraries that this takes."""

import logging
import pickle
import shlex

from slackwater.cli.child import SendToParent
from slackwater.cli.keys import ensure_admin_key
from slackwater.cli.on_demand.checks import fetch_on_demand, served_info
from slackwater.cli.replicas import on_demand_share
from slackwater.cli.roles import Prepared
from slackwater.core.addresses import AddressGuard
from slackwater.core.errors import StartupError
from slackwater.core.models import Capabilities, ModelInfo
from slackwater.core.settings import Settings
from slackwater.engine.models.checkpoint import Checkpoint, fetch_any, read_config
from slackwater.engine.models.encoder_checkpoint import EncoderCheckpoint
from slackwater.engine.models.parallel import Parallelism
from slackwater.store import Store
from slackwater.store.on_demand import Listing

log = logging.getLogger(__name__)


def run(report: SendToParent, settings: Settings, whole: bool, instance: str) -> None:
    """`whole` is for `serve`, which is all of an installation. A fleet's worker touches only its own models."""
    # Whatever can be refused at once is refused before a long download.
    AddressGuard(settings.webhook_allow)
    aliases, pooling = _aliases(settings)
    if settings.node_rank:
        return report(_prepared(settings, None, _fetch(settings)))
    with Store.open(settings) as store:
        checkpoints = _fetch(settings)
        for checkpoint in checkpoints.values():
            store.catalogue.register(served_info(checkpoint, settings))
        _update_listings(settings, store, whole)
        # A server that is down now must not stop submits. Its worker states the facts once it answers.
        for name in set(settings.always_on) - {model.name for model in store.catalogue.models()}:
            store.catalogue.register(
                ModelInfo(name, settings.context_length or 0, Capabilities(vision=True, known=False))
            )
        if whole or aliases:
            store.catalogue.set_aliases(aliases, of=None if whole else settings.served, pooling=pooling)
        if admin_key := ensure_admin_key(settings) if whole else None:
            store.keys.set_admin(admin_key)
        if whole:
            _warn_of_unserved_batches(settings, store, instance)
    report(_prepared(settings, admin_key, checkpoints))


def _update_listings(settings: Settings, store: Store, whole: bool) -> None:
    """Serving a model always on takes back its removal. Under `serve` it is then no longer on demand either."""
    for name, listing in store.on_demand.listings().items():
        if name in settings.always_on and (whole or listing.removed):
            store.on_demand.set_listing(name, Listing())
        elif name in settings.on_demand and listing.removed:
            command = f"slackwater models add {shlex.quote(name)}"
            log.warning("%s was removed, so it takes no requests despite --on-demand. To undo that: %s", name, command)


def _warn_of_unserved_batches(settings: Settings, store: Store, instance: str) -> None:
    served = {*settings.served, *(name for name, each in store.on_demand.listings().items() if each.added_at)}
    # The rows of this command's own last run may outlive it by a lease.
    served |= {each.model for each in store.workers.live() if not each.name.startswith(f"{instance}/")}
    served |= {
        name for each in store.on_demand.devices() if not each.name.startswith(f"{instance}/") for name in each.models
    }
    for model, backlog in sorted(store.overview.backlogs().items()):
        if model not in served:
            log.warning(
                "Batches are waiting for %s, which is not served (unfinished items: %s). They are kept until it is. "
                "Restart with --model or --on-demand for it, or run: slackwater models add %s",
                model,
                f"{backlog.items:,}",
                shlex.quote(model),
            )


def require_decoder(settings: Settings) -> None:
    """Refuse the settings that apply to decoders alone, if every model is an encoder."""
    divided = Parallelism.of(settings).ranks > 1
    if (divided or settings.role != "both") and not any(map(read_config, (*settings.model, *settings.on_demand))):
        if divided:
            raise StartupError("--tensor-parallel divides decoders, and an encoder runs on one device: leave it out.")
        raise StartupError(f"--role {settings.role} needs a model that generates text; an encoder has no KV cache.")


def _fetch(settings: Settings) -> dict[str, Checkpoint | EncoderCheckpoint]:
    device, parallelism = "cuda" if settings.devices else settings.device, Parallelism.of(settings)
    require_decoder(settings)
    always_on = {
        given: fetch_any(given, device=device, quantize=settings.quantize, parallelism=parallelism)
        for given in settings.model
    }
    return always_on | {
        given: fetch_on_demand(settings, given, on_demand_share(settings)) for given in settings.on_demand
    }


def _prepared(
    settings: Settings, admin_key: str | None, checkpoints: dict[str, Checkpoint | EncoderCheckpoint]
) -> Prepared:
    if settings.model:
        log.info(
            "Loading %s. The first start also compiles kernels, which can take a minute.", ", ".join(settings.model)
        )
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
