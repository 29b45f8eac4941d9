"""Puts the repository's cli/, client/ and core/ into the wheel and the sdist.

Symbolic links to them would be simpler, but Git on Windows checks those out as text files.
"""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDERS = ("cli", "client", "core")


class SharedFolders(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise ValueError("slackwater-client has no editable install; use `pip install -e .` in the repository.")
        here = Path(self.root)
        source = here if (here / "PKG-INFO").exists() else here.parent  # An sdist has its own copy.
        prefix = "slackwater/" if self.target_name == "wheel" else ""
        for name in (*FOLDERS, "LICENSE"):
            build_data["force_include"][str(source / name)] = prefix + name
