"""A frame's progress: a bar that updates in place in a notebook, and elsewhere a line now and then on stderr."""

import html
import sys
import time
from typing import Any

from slackwater.client.jobs import JobProgress
from slackwater.core.units import duration

_BAR_EVERY_S, _LINE_EVERY_S = 0.25, 15.0


class FrameProgress:
    def __init__(self, total: int, visible: bool) -> None:
        self.last = JobProgress(total, 0, 0, 0)
        self._visible, self._in_notebook = visible, _in_notebook()
        self._bar: Any = None
        self._notes: list[str] = []
        self._shown_at = time.monotonic()
        self._pace_from: tuple[float, int] | None = None
        """A time, and the rows that had ended by then."""
        self._kept: int | None = None
        """The answers that an earlier call with the same rows left."""
        if self._in_notebook:
            self._show(f"Reading {total:,} rows.")

    def update(self, progress: JobProgress) -> None:
        if self._kept is None and not progress.unreachable:
            self._kept = progress.ended - progress.failed
        self.last = progress = progress._replace(reused=max(progress.reused, self._kept or 0))
        now, notes = time.monotonic(), _notes(progress)
        if progress.hold or progress.unreachable or self._pace_from is None:
            self._pace_from = now, progress.ended  # The time for which a job is held says nothing about its pace.
        if notes == self._notes and now - self._shown_at < (_BAR_EVERY_S if self._in_notebook else _LINE_EVERY_S):
            return
        self._notes, self._shown_at = notes, now
        line = f"{progress.ended:,} of {progress.total:,} rows, {progress.reused:,} reused, {progress.failed:,} failed"
        since, ended = self._pace_from
        if ended < progress.ended < progress.total:
            seconds_a_row = (now - since) / (progress.ended - ended)
            line += f", about {duration((progress.total - progress.ended) * seconds_a_row)} left"
        self._show(f"{line}.", *notes)

    def finish(self, failed: int, cut: int) -> None:
        total, reused = self.last.total, self.last.reused
        lines = [f"{total - failed:,} of {total:,} rows answered, {reused:,} reused, {failed:,} failed."]
        if cut:
            lines.append(f"{cut:,} cut short. With a larger max_tokens, only those run again.")
        self._show(*lines)

    def interrupted(self) -> None:
        self._show(
            f"Stopped with {self.last.ended:,} of {self.last.total:,} rows done, which are kept.",
            "The server goes on with the rows that it has, and the same call resumes.",
            "To cancel them, find the job with `slackwater batches jobs`, and give it to `slackwater batches cancel`.",
        )

    def _show(self, *lines: str) -> None:
        if not self._visible:
            return
        if not self._in_notebook:
            print(*lines, sep="\n", file=sys.stderr, flush=True)
            return
        bar = f'<progress value="{self.last.ended}" max="{self.last.total}"></progress> '
        forms = {"text/plain": "\n".join(lines), "text/html": bar + "<br>".join(map(html.escape, lines))}
        if self._bar is None:
            self._bar = sys.modules["IPython.display"].display(forms, raw=True, display_id=True)
        else:
            self._bar.update(forms, raw=True)


def _notes(progress: JobProgress) -> list[str]:
    """What the job is waiting for, and the server's warning."""
    if progress.unreachable:
        return ["Waiting for the server."]
    notes = [str(note) for note in (progress.hold, progress.warning) if note]
    return ["".join(char if char.isprintable() else " " for char in note) for note in notes]


def _in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    return hasattr(shell, "kernel")
