"""Runs `uv pip install` with these arguments, taking packages from where pip would take them.

uv installs in a fraction of pip's time, but reads none of pip's settings, and those may name a mirror or a folder with
a CPU build of torch.
"""

import ast
import os
import subprocess
import sys


def pip_settings() -> dict[str, str]:
    listed = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    given = dict(line.split("=", 1) for line in listed.splitlines())
    return {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")  # A later one overrides an earlier one.
        for key, value in given.items()
        if key.startswith(section)
    }


def main() -> int:
    settings = pip_settings()
    flags = ["--system-certs", "--index-strategy", "unsafe-best-match"]  # as pip chooses
    for name in ("index-url", "extra-index-url", "find-links", "trusted-host", "constraint"):
        flags += [f"--{name}={value}" for value in settings.get(name, "").split()]
    if settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        flags.append("--no-index")
    variables = {"cert": "SSL_CERT_FILE", "proxy": "ALL_PROXY"}
    variables |= dict.fromkeys(("timeout", "default-timeout"), "UV_HTTP_TIMEOUT")
    environment = os.environ | {variable: settings[name] for name, variable in variables.items() if name in settings}
    return subprocess.call([sys.executable, "-m", "uv", "pip", "install", *flags, *sys.argv[1:]], env=environment)


if __name__ == "__main__":
    sys.exit(main())
