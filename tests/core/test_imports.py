"""The one import rule that import-linter cannot state, because it has no notion of the standard library."""

import subprocess
import sys

SCRIPT = """
import importlib, pkgutil, sys
before = set(sys.modules)
import slackwater.core as core
for module in pkgutil.iter_modules(core.__path__, "slackwater.core."):
    importlib.import_module(module.name)
loaded = {name.partition(".")[0] for name in sys.modules.keys() - before} - sys.stdlib_module_names
print(*(name for name in loaded if not name.startswith("_sysconfigdata")))  # The list lacks this generated module.
"""


def test_core_needs_only_the_standard_library():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split() == ["slackwater"]
