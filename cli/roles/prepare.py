"""Readies the store and the models, then exits, so that the supervisor never holds the libraries that this takes."""

import logging
import pickle

from slackwater.cli.child import Report
from slackwater.cli.keys import ensure_admin_key
from slackwater.cli.roles import Prepared
from slackwater.core.addresses import AddressGuard
from slackwater.core.errors import StartupError
from slackwater.core.models import ModelInfo
from slackwater.core.settings import Settings
from slackwater.engine.checkpoint import fetch
from slackwater.store import Store

log = logging.getLogger(__name__)


def run(report: Report, settings: Settings, whole: bool) -> None:
    """`whole` is for `serve`, which is all of an installation. A fleet's worker touches only its own models."""
    # Whatever can be refused at once is refused before a long download.
    AddressGuard(settings.webhook_allow)
    aliases = _aliases(settings)
    with Store.open(settings) as store:
        checkpoints = {given: fetch(given, device=settings.device) for given in settings.model}
        for checkpoint in checkpoints.values():
            longest = checkpoint.config.context_length
            store.catalogue.register(ModelInfo(checkpoint.name, min(longest, settings.context_length or longest)))
        if whole or aliases:
            store.catalogue.set_aliases(aliases, of=None if whole else settings.model)
        if admin_key := ensure_admin_key(settings) if whole else None:
            store.keys.set_admin(admin_key)
    log.info("Loading %s. The first start also compiles kernels, which can take a minute.", ", ".join(checkpoints))
    report(Prepared(admin_key, {checkpoint.name: pickle.dumps(checkpoint) for checkpoint in checkpoints.values()}))


def _aliases(settings: Settings) -> dict[str, str]:
    aliases: dict[str, str] = {}
    for entry in settings.alias:
        alias, _, target = entry.partition("=")
        if alias in aliases or alias in settings.model:
            raise StartupError(f"The alias {alias} is already the name of a model or of another alias.")
        aliases[alias] = target
    return aliases
