"""The admin key that is saved in the data folder, and new keys for accounts."""

import os
from collections.abc import Mapping

from slackwater.core.errors import SlackwaterError
from slackwater.core.local_server import admin_key_path, read_admin_key
from slackwater.core.settings import Settings


def ensure_admin_key(settings: Settings) -> str:
    from slackwater.store.accounts.keys import new_key_secret

    if key := read_admin_key(settings):
        return key
    save_admin_key(settings, key := new_key_secret())
    return key


def save_admin_key(settings: Settings, key: str) -> None:
    with open(admin_key_path(settings), "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(key + "\n")


def create_key_offline(settings: Settings, body: Mapping[str, object]) -> str:
    """What `POST /admin/keys` does, for when no server is running."""
    from slackwater.app.keys import issue_key
    from slackwater.protocol.admin import NewKey
    from slackwater.protocol.common.body import validated_fields
    from slackwater.store import Store
    from slackwater.store.catalogue import by_name

    rules = validated_fields(NewKey, body)
    with Store.open(settings) as store:
        if "models" in rules:
            names = by_name(store.catalogue.models())
            if unknown := set(rules["models"]) - names.keys():
                raise SlackwaterError(f"No model is named {unknown.pop()}; serve it first.")
            rules["models"] = sorted({names[name].name for name in rules["models"]})
        return issue_key(store, rules, "the command line")[1]
