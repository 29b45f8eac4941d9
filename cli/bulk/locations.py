"""Where a job's files come from and go to: paths, folders and globs, on this machine or at any URL of fsspec's."""

import gzip
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from slackwater.cli.bulk.tables import KINDS, kind_of
from slackwater.core.errors import SlackwaterError

_BLOCK_BYTES = 16 << 20
_WILDCARD = re.compile(r"[*?\[]")
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?[^\s/]*=\S*")
"""The user and password of a URL, and its query, which may hold a signature."""


class Location:
    path: str

    def __init__(self, given: str) -> None:
        self.shown = _SECRETS.sub("", given) if "://" in given else given
        with self.explain_errors("open"):
            try:
                self.fs, self.path = fsspec.url_to_fs(given) if "://" in given else (LocalFileSystem(), given)
            except ImportError as error:
                fix = "pip install s3fs" if given.startswith("s3") else error
                raise SlackwaterError(f"{self.shown} needs another package: {fix}.") from None
        self.fs.invalidate_cache()  # fsspec shares a file system, and its listings, within a process.
        self.is_local = isinstance(self.fs, LocalFileSystem)
        if self.is_local:
            path = Path(self.path).expanduser()  # A link to a file keeps its own name, which gives the format.
            with self.explain_errors("open"):
                self.path = (path.resolve() if path.is_dir() else path.parent.resolve() / path.name).as_posix()
        self.name = self.path if self.is_local else self.shown
        """The same from any working folder, and without secrets."""

    def identity_of(self, path: str) -> object:
        """Equal for two names of one local file, as through a link or where letter case does not matter."""
        if self.is_local:
            with suppress(OSError):
                found = Path(path).stat()
                return found.st_dev, found.st_ino
        return self.fs, path

    @contextmanager
    def explain_errors(self, action: str, advice: str = "") -> Iterator[None]:
        try:
            yield
        except SlackwaterError:
            raise
        except Exception as error:  # Each file system has errors of its own.
            cause = _SECRETS.sub("", getattr(error, "strerror", None) or f"{type(error).__name__}: {error}")
            raise SlackwaterError(f"Cannot {action} {self.shown} ({cause[:300]}).{advice}") from None


class InputFile(NamedTuple):
    location: Location
    path: str
    name: str
    """The name of the job's copy: the path below the folder or glob, without .gz."""

    def copy_to(self, folder: Path) -> None:
        (copy := folder / self.name).parent.mkdir(parents=True, exist_ok=True)
        zipped = _SECRETS.sub("", self.path).lower().endswith(".gz")
        with (
            self.location.explain_errors("read"),
            copy.open("wb") as target,
            self.location.fs.open(self.path, "rb", block_size=_BLOCK_BYTES) as file,
        ):
            shutil.copyfileobj(gzip.GzipFile(fileobj=file) if zipped else file, target, 1 << 20)


class Inputs:
    """The files that the command's arguments name, in order. Those of a folder or a glob are sorted by name."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._locations = list(map(Location, arguments))
        self._patterns: list[tuple[Location, str]] = []
        found = [(each, *file) for each in self._locations for file in self._list(each)]
        levels = zip(*(folder.split("/") for _, _, folder in found), strict=False)
        root = list(takewhile(lambda names: len(set(names)) == 1, levels))
        self.files = [InputFile(each, path, _copy_name(path, len(root))) for each, path, _ in found]
        self._identities = {each.identity_of(path) for each, path, _ in found}
        self.is_one_file = len(found) == 1 and not self._patterns
        self.name = " ".join(each.name for each in self._locations)
        if len({file.name.casefold() for file in self.files}) < len(self.files):
            raise SlackwaterError("Two of the input files have the same name; name each file once.")
        if len(kinds := {kind_of(Path(file.name)) for file in self.files}) > 1:
            raise SlackwaterError(f"The input mixes {' and '.join(sorted(kinds))} files; give a glob, such as '*.csv'.")
        (self.kind,) = kinds

    def includes(self, location: Location, path: str) -> bool:
        """Whether a file at `path` would be read as an input, now or when the command is given again."""
        names = [path, *map(str, PurePosixPath(path).parents)]  # A folder that a glob matches is read whole.
        patterns = [pattern for each, pattern in self._patterns if each.fs == location.fs]
        matched = any(re.match(pattern, name) for pattern in patterns for name in names)
        return matched or location.identity_of(path) in self._identities

    def _list(self, location: Location) -> list[tuple[str, str]]:
        """Each file's path, and the folder that its name starts from."""
        fs, path = location.fs, location.path
        with location.explain_errors("read"):
            if fs.isfile(path):
                return [(path, _SECRETS.sub("", path).rpartition("/")[0])]
            if fs.isdir(path):
                root, found = path.rstrip("/"), fs.find(path)
                self._patterns.append((location, re.escape(f"{root}/")))
            elif wildcard := _WILDCARD.search(path):
                root = path[: wildcard.start()].rpartition("/")[0]
                matches = fs.glob(path, detail=True).items()
                found = [
                    file for at, info in matches for file in (fs.find(at) if info["type"] == "directory" else [at])
                ]
                self._patterns.append((location, glob_translate(path)))
            else:
                with suppress(FileNotFoundError):
                    fs.info(path)  # It raises any other cause, such as missing credentials, which `isfile` hides.
                raise SlackwaterError(f"There is no file {location.shown}.")
        if not (tables := sorted({file for file in found if _is_table(file.removeprefix(root))})):
            raise SlackwaterError(f"There is no .csv, .tsv, .xlsx, .parquet or .jsonl file in {location.shown}.")
        return [(file, root) for file in tables]


def _is_table(name: str) -> bool:
    """Spark and Excel leave files such as _SUCCESS, .part.crc and ~$book.xlsx beside the data."""
    path = PurePosixPath(name.lower().removesuffix(".gz"))
    return path.suffix in KINDS and not any(part.startswith((".", "_", "~$")) for part in path.parts)


def _copy_name(path: str, root_parts: int) -> str:
    """An object's key may have parts, such as .., that must not lead out of the job's folder."""
    path = _SECRETS.sub("", path) if "://" in path else path
    parts = [re.sub(r"[\\:]|^\.+$", "_", part) for part in path.split("/")[root_parts:] if part]
    return re.sub(r"(?i)\.gz$", "", "/".join(parts))


class Output:
    """One file, or one for each input file: in a folder, or with that file's name in place of a `*`."""

    def __init__(self, given: str, inputs: Inputs) -> None:
        self.location = location = Location(given)
        with location.explain_errors("write"):
            self._is_folder = given.endswith(("/", os.sep)) or location.fs.isdir(location.path)
        self.is_one_file = not self._is_folder and "*" not in location.path
        self.paths = list(dict.fromkeys(self.path_for(file.name) for file in inputs.files))
        if not self.is_one_file and len(self.paths) < len(inputs.files):
            raise SlackwaterError(f"Two input files would have the same name in {location.shown}; give -o a folder.")
        if any(inputs.includes(location, path) for path in self.paths):
            raise SlackwaterError(f"{location.shown} is the input, or among its files; give -o another name.")
        self._check_writable()

    def path_for(self, input_name: str) -> str:
        path, name = self.location.path, PurePosixPath(input_name)
        if self._is_folder:
            suffix = {".xlsm": ".xlsx", ".json": ".jsonl"}.get(name.suffix.lower(), name.suffix)
            return f"{path.rstrip('/')}/{name.with_suffix(suffix)}"
        return path.replace("*", str(name.with_suffix("")), 1)

    def exists(self) -> bool:
        with self.location.explain_errors("write"):
            return any(map(self.location.fs.exists, self.paths))

    def _check_writable(self) -> None:
        location = self.location
        if location.is_local:
            folders = Path(self.paths[0]).parents  # Those of a folder output are made.
            folder = folders[0] if self.is_one_file else next(each for each in folders if each.exists())
            if not folder.is_dir() or not os.access(folder, os.W_OK):
                raise SlackwaterError(
                    f"Cannot write {location.shown}; give -o a file in a folder that exists and is yours."
                )
        elif bucket := location.path.partition("/")[0]:
            with location.explain_errors("write"):
                if not location.fs.exists(bucket):
                    raise SlackwaterError(
                        f"Cannot write {location.shown}; there is no bucket {bucket} for these credentials."
                    )

    @contextmanager
    def writing(self, path: str, scratch: Path) -> Iterator[Path]:
        """Yield a local file to write. It then appears at `path` whole, or not at all."""
        location = self.location
        with location.explain_errors("write", " The answers are kept; try again, or another -o."):
            if location.is_local:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                yield Path(path)
                return
            with tempfile.TemporaryDirectory(prefix="output-", dir=scratch) as folder:
                yield (local := Path(folder) / f"output{PurePosixPath(_SECRETS.sub('', path)).suffix}")
                with (
                    location.fs.transaction,
                    local.open("rb") as file,
                    location.fs.open(path, "wb", block_size=_BLOCK_BYTES) as target,
                ):
                    shutil.copyfileobj(file, target, 1 << 20)
