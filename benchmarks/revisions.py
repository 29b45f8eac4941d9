"""Makes `slackwater` importable from the working tree or from any commit, by this interpreter and its libraries."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BASELINE = "73b6fa9"
_EXPORTS = ROOT / ".tools" / "revisions"  # Kept between runs, so that each commit's kernels are compiled only once.


@dataclass(frozen=True, slots=True)
class Code:
    label: str
    tree: Path
    """A folder named `slackwater` that holds the repository's files."""

    @property
    def environment(self) -> dict[str, str]:
        """The variables with which a process and its children import this code instead of the installed package."""
        return {"PYTHONPATH": str(self.tree.parent)}

    def console_script(self) -> str:
        """Python source that does what this code's `slackwater` command does."""
        project = tomllib.loads((self.tree / "pyproject.toml").read_text())["project"]
        module, function = project["scripts"]["slackwater"].split(":")
        return f"import sys, {module}; sys.exit({module}.{function}())"


@contextmanager
def working_tree() -> Iterator[Code]:
    with tempfile.TemporaryDirectory() as folder:
        (tree := Path(folder, "slackwater")).symlink_to(ROOT)
        yield _checked(Code(_git("describe", "--always", "--dirty").decode().strip(), tree))


def export(revision: str) -> Code:
    commit = _git("rev-parse", "--verify", "--short", "--end-of-options", f"{revision}^{{commit}}").decode().strip()
    tree = _EXPORTS / commit / "slackwater"
    if not tree.exists():
        tree.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=tree.parent) as partial,
            tarfile.open(fileobj=io.BytesIO(_git("archive", "--prefix=slackwater/", commit))) as archive,
        ):
            archive.extractall(partial)
            Path(partial, "slackwater").rename(tree)
    return _checked(Code(commit, tree))


def _git(*arguments: str) -> bytes:
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True)
    if done.returncode:
        problem = done.stderr.decode().strip()
        raise SystemExit(f"`git {' '.join(arguments)}` failed ({problem}): use a clone that has the revision.")
    return done.stdout


def _checked(code: Code) -> Code:
    """If the installed package came first on the path, a comparison would be of one version with itself."""
    command = [sys.executable, "-P", "-c", "import slackwater.engine; print(slackwater.engine.__file__)"]
    found = subprocess.check_output(command, env=os.environ | code.environment, text=True).strip()
    if not Path(found).is_relative_to(code.tree):
        raise SystemExit(f"Python imports {found} instead of the code of {code.label} in {code.tree}.")
    return code
