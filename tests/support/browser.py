"""Headless Chromium, driven by Playwright.

`python -m tests.support.browser` gets one if this machine has none: Debian's, unpacked into .tools/, which needs no
root, or elsewhere Playwright's own.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from tests.support.services import TOOLS

_UNPACKED = TOOLS / "chromium"
_PACKAGE = "chromium-headless-shell"
# It must reach for nothing but the page under test.
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def find_chromium() -> str | None:
    return shutil.which("chromium") or shutil.which(_PACKAGE, path=_UNPACKED / "usr/lib/chromium")


def unpack_from_debian() -> None:
    apt = _UNPACKED / "apt"
    for folder in ("lists/partial", "archives/partial"):
        (apt / folder).mkdir(parents=True, exist_ok=True)
    private = [
        f"-oDir::State::lists={apt}/lists",
        f"-oDir::Cache={apt}",
        "-oDebug::NoLocking=1",
        "-oAPT::Sandbox::User=root",
    ]
    subprocess.run(["apt-get", "-qq", *private, "update"], check=False)  # One broken source need not stop us.
    subprocess.run(
        ["apt-get", "-qq", *private, "install", "--download-only", "--no-install-recommends", _PACKAGE], check=True
    )
    for package in apt.glob("archives/*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, _UNPACKED], check=True)
    shutil.rmtree(apt)


@contextmanager
def chromium() -> Iterator[Browser]:
    libraries = [
        *_UNPACKED.glob("usr/lib/*-linux-gnu"),
        *_UNPACKED.glob("usr/lib/*-linux-gnu/pulseaudio"),
        *_UNPACKED.glob("lib/*"),
    ]
    environment = {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries))} if libraries else None
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=find_chromium(), args=_FLAGS, env=environment) as browser,
    ):
        yield browser


if __name__ == "__main__":
    if find_chromium() is None:
        if Path("/etc/os-release").exists() and "\nID=debian" in Path("/etc/os-release").read_text():
            print(f"Unpacking Debian's {_PACKAGE} into {_UNPACKED}", file=sys.stderr)
            unpack_from_debian()
        else:
            subprocess.run([sys.executable, "-m", "playwright", "install", "--only-shell", "chromium"], check=True)
    with chromium() as browser:
        print(f"chromium: {browser.version}", file=sys.stderr)
