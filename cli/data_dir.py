"""The data folder."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager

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
def sole_use(settings: Settings) -> Iterator[None]:
    create(settings)
    with (settings.data_dir / "serve.lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"Another Slackwater is using {settings.data_dir}; stop it, or choose another --data-dir."
            raise StartupError(message) from None
        yield
