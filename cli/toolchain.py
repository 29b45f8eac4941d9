"""Checks for what Triton needs to build its launcher, a C extension that it compiles on the host at its first use."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory


def missing_for_triton() -> list[str]:
    """One sentence for each missing part, with the package that has it. They are looked for where Triton looks."""
    missing, include = [], _python_include_dir()
    if not (include / "Python.h").exists():
        python = f"python{sys.version_info.major}.{sys.version_info.minor}"
        missing.append(f"{include} lacks Python's headers: install {python}-dev ({python}-devel on Red Hat).")
    named = os.environ.get("CC")
    compiler = shutil.which("gcc") or shutil.which("clang") if named is None else shutil.which(named)
    if compiler is None:
        cause = "There is no C compiler" if named is None else f"CC is {named!r}, which is not a program"
        missing.append(f"{cause}: install gcc{'' if named is None else ' and unset CC'}.")
    elif error := _compile_error(compiler):
        missing.append(f"{compiler} cannot build a library ({error}): install libc6-dev (glibc-devel on Red Hat).")
    return missing


def _python_include_dir() -> Path:
    scheme = sysconfig.get_default_scheme()
    # Debian's own scheme points into /usr/local, where its packages put no headers.
    return Path(sysconfig.get_path("include", "posix_prefix" if scheme == "posix_local" else scheme))


def _compile_error(compiler: str) -> str | None:
    with TemporaryDirectory() as folder:
        command = [compiler, "-x", "c", "-", "-shared", "-fPIC", "-o", f"{folder}/check.so"]
        done = subprocess.run(command, input="#include <stdlib.h>\nint check;\n", capture_output=True, text=True)
    if not done.returncode:
        return None
    return done.stderr.strip().partition("\n")[0] or f"exit status {done.returncode}"
