"""The admin key that is saved in the data folder, and new keys for accounts."""

import os
from pathlib import Path

from slackwater.core.errors import SlackwaterError
from slackwater.core.settings import Settings

MAX_ACCOUNT_LENGTH = 100


def admin_key_path(settings: Settings) -> Path:
    return settings.data_dir / "admin.key"


def read_admin_key(settings: Settings) -> str | None:
    """The configured admin key, or else the saved one."""
    if settings.admin_key:
        return settings.admin_key
    path = admin_key_path(settings)
    try:
        return path.read_text().strip() or None
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SlackwaterError(f"Cannot read the admin key from {path}: {error.strerror}.") from None


def ensure_admin_key(settings: Settings) -> str:
    from slackwater.store.keys import new_key_secret

    if key := read_admin_key(settings):
        return key
    save_admin_key(settings, key := new_key_secret())
    return key


def save_admin_key(settings: Settings, key: str) -> None:
    with open(admin_key_path(settings), "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(key + "\n")


def create(settings: Settings, account: str, requests_per_minute: int | None, tokens_per_minute: int | None) -> str:
    from slackwater.store import Store

    if not (account.strip() and account.isprintable() and len(account) <= MAX_ACCOUNT_LENGTH):
        raise SlackwaterError(f"An account's name must be 1 to {MAX_ACCOUNT_LENGTH} printable characters.")
    with Store.open(settings) as store:
        return store.keys.create(account, requests_per_minute, tokens_per_minute)[1]
