"""Runs each part in turn. The report is rewritten after each figure, and a part that fails costs only its own."""

import json
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
import triton

from benchmarks.gpu.at_engine import EngineParts
from benchmarks.gpu.bench import Figure
from benchmarks.gpu.parts import Part

_WEB_PACKAGES = "aiohttp alembic celery fastapi httpx llguidance msgspec psutil pydantic sqlalchemy typer uvicorn"
_OVERRUN, _LEAST_LIMIT_S = 3, 60
"""A part is stopped at this multiple of its budget, or after this long if that is later."""
_CLEAN_UP_S = 10
"""How long a stopped part may clean up, which hangs too if its server has hung."""


class OutOfTime(SystemExit):
    """A `SystemExit`, because neither an event loop nor an `except Exception` swallows one."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise OutOfTime

    previous = signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds, _CLEAN_UP_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


class Report:
    def __init__(self, title: str, out: Path, began: float, limit_s: float) -> None:
        self.failed = False
        """A part broke or a check failed. A missed target of speed, or a part that was left out, is only reported."""
        self._title, self._out, self._began, self._limit_s = title, out, began, limit_s
        self._figures: list[Figure] = []
        self._notes: list[str] = []
        self._finished: set[str] = set()

    def run(self, part: Part, parts: object) -> None:
        """`parts` has a method of the part's name, which yields its figures."""
        left_s = self._began + self._limit_s - time.monotonic()
        if part.needs and part.needs not in self._finished:
            return self.note(f"Skipped `{part.name}`: it needs `{part.needs}`.")
        if part.budget_s > left_s:
            times = f"it takes about {part.budget_s:g} s, and {max(left_s, 0):.0f} s were left"
            return self.note(f"Skipped `{part.name}`: {times}. Run it with `--parts {part.name}`.")
        limit_s = min(max(_OVERRUN * part.budget_s, _LEAST_LIMIT_S), left_s)
        try:
            with time_limit(limit_s), torch.no_grad():
                for figure in getattr(parts, part.name)():
                    self._add(figure)
                    self.failed |= part.is_check and not figure.met
            self._finished.add(part.name)
        except OutOfTime:
            self.note(f"Stopped `{part.name}` after {limit_s:.0f} s.")
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            self._add(Figure(f"Errors in {part.name}", 1, repr(error)[:200], most=0))
            self.failed = True

    def note(self, sentence: str) -> None:
        self._notes.append(f"- {sentence}")
        self._write(sentence)

    def _add(self, figure: Figure) -> None:
        self._figures.append(figure._replace(value=float(figure.value)))
        self._write(_row(figure))

    def _write(self, news: str) -> None:
        print(f"{time.monotonic() - self._began:4.0f} s {news}", flush=True)
        table = ["| | Measured | Target | Met | |", "|---|---|---|---|---|", *map(_row, self._figures)]
        (self._out / "gpu.md").write_text("\n".join([self._title, "", *table, "", *self._notes]).rstrip() + "\n")
        figures = [each._asdict() | {"met": each.met} for each in self._figures]
        (self._out / "gpu.json").write_text(json.dumps(figures, indent=1))


def run(parts: list[Part], toy: bool, layers: int | None, out: Path, root: Path, began: float, limit_s: float) -> int:
    """Returns the exit status. The report ends within `limit_s` of `began`, a `time.monotonic()`."""
    if not toy and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. To try the report without one, add --toy.")
    at_engine = EngineParts(toy, layers, root)
    versions = ", ".join(f"{module.__name__} {module.__version__}" for module in (torch, triton, transformers))
    title = f"# The GPU path on {at_engine.bench.device.product}\n\n{versions}." + f" {layers} layers." * bool(layers)
    out.mkdir(parents=True, exist_ok=True)
    report, http_parts = Report(title, out, began, limit_s), [part for part in parts if part.http]
    if http_parts and (absent := [name for name in _WEB_PACKAGES.split() if not find_spec(name)]):
        report.note(f"Skipped the HTTP parts: this host lacks {', '.join(absent)}. `pip install .` adds them.")
    elif http_parts:
        from benchmarks.gpu.over_http import HttpParts

        with closing(HttpParts(toy, layers, out)) as over_http:
            for part in http_parts:
                report.run(part, over_http)
    for part in parts:
        if not part.http:
            report.run(part, at_engine)
    print(f"The report is in {out / 'gpu.md'}")
    return int(report.failed)


def _row(figure: Figure) -> str:
    bounds = {"at least": figure.least, "at most": figure.most}
    target = ", ".join(f"{words} {bound:,g}" for words, bound in bounds.items() if bound is not None)
    value = f"{figure.value:,.0f}" if figure.value >= 1000 else f"{figure.value:.3g}"
    return f"| {figure.name} | {value} | {target} | {target and ('yes' if figure.met else 'NO')} | {figure.detail} |"
