"""The data folder."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from slackwater.core.errors import StartupError
from slackwater.core.settings import Settings


def create(settings: Settings) -> None:
    folder = settings.data_dir
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / "serve.lock").touch()
    except OSError as error:
        raise StartupError(f"Cannot use {folder} for data ({error.strerror}); choose another --data-dir.") from None


@contextmanager
def lock(settings: Settings) -> Iterator[None]:
    create(settings)
    with (settings.data_dir / "serve.lock").open("a") as file:
        if not try_lock(file):
            raise StartupError(
                f"Another Slackwater is using {settings.data_dir}; stop it, or choose another --data-dir."
            )
        yield


def try_lock(file: IO[str]) -> bool:
    """Take an exclusive lock that lasts until `file` is closed. False if somebody else holds it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
