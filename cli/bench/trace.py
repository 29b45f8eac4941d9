"""Arrival traces: Azure's CSV, Mooncake's JSON lines, or a seeded synthetic one."""

import csv
import json
import math
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import groupby, islice, pairwise
from pathlib import Path

from dateutil import parser

from slackwater.core.errors import SlackwaterError

MOONCAKE_BLOCK_TOKENS = 512
_AZURE_COLUMNS = ("timestamp", "contexttokens", "generatedtokens")
_MAX_TOKENS = 10_000_000


@dataclass(frozen=True, slots=True)
class Arrival:
    at_s: float
    prompt_tokens: int
    output_tokens: int
    prefix: tuple[int, ...] = ()
    """The ids of the prompt's blocks. Prompts that begin with the same ids begin with the same tokens."""
    block_tokens: int = MOONCAKE_BLOCK_TOKENS


def synthetic(count: int, seed: int) -> list[Arrival]:
    """Poisson arrivals, with log-normal lengths of about a chat service's size."""
    rng, at_s, arrivals = random.Random(seed), 0.0, []
    for _ in range(count):
        lengths = (math.ceil(rng.lognormvariate(math.log(median), 0.6)) for median in (900, 180))
        arrivals.append(Arrival(at_s, next(lengths), next(lengths)))
        at_s += rng.expovariate(1)
    return arrivals


def read(path: Path, count: int) -> list[Arrival]:
    """The file's first `count` requests, from time zero."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = ((number, line) for number, line in enumerate(file, 1) if line.strip(' \t\n,;"'))
            head = list(islice(lines, count + 50))  # with room for a title above the header
    except OSError as error:
        raise SlackwaterError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SlackwaterError(f"{path} is not UTF-8 text: save it as UTF-8.") from None
    parse = _mooncake if head and head[0][1].lstrip().startswith("{") else _azure
    arrivals = sorted(islice(parse(path, head), count), key=lambda arrival: arrival.at_s)
    if len({arrival.at_s for arrival in arrivals}) < 2:
        raise SlackwaterError(f"The first {count} requests of {path} do not span any time: raise --requests.")
    return _spread([replace(arrival, at_s=arrival.at_s - arrivals[0].at_s) for arrival in arrivals])


def scale_lengths(arrivals: list[Arrival], prompt: float, output: float) -> list[Arrival]:
    """Every answer keeps two tokens, so that it has a time per token."""
    return [
        replace(
            arrival,
            prompt_tokens=max(1, round(arrival.prompt_tokens * prompt)),
            output_tokens=max(2, round(arrival.output_tokens * output)),
            block_tokens=max(1, round(arrival.block_tokens * prompt)),
        )
        for arrival in arrivals
    ]


def _azure(path: Path, lines: list[tuple[int, str]]) -> Iterator[Arrival]:
    for header, (_, line) in enumerate(lines):
        separator = max(",;\t|", key=line.count)
        names = [re.sub("[^a-z]", "", name.lower()) for name in line.split(separator)]
        if set(_AZURE_COLUMNS) <= set(names):
            rows = lines[header + 1 :]
            break
    else:
        raise SlackwaterError(
            f"{path} is not a trace: it needs the columns TIMESTAMP, ContextTokens and GeneratedTokens, "
            "or JSON lines with timestamp, input_length and output_length."
        )
    for number, line in rows:
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            timestamp, prompt, output = (cells[names.index(name)].strip() for name in _AZURE_COLUMNS)
            yield Arrival(_parse_timestamp(timestamp), _length(prompt), _length(output))
        except (ValueError, IndexError, OverflowError, csv.Error):
            raise SlackwaterError(
                f"Line {number} of {path} reads {line.strip()[:80]!r}: it needs a time that reads only one way, "
                "such as 2023-11-16 18:15:46.68, and two whole token counts."
            ) from None


def _mooncake(path: Path, lines: list[tuple[int, str]]) -> Iterator[Arrival]:
    for number, line in lines:
        try:
            row = {name.lower(): value for name, value in json.loads(line).items()}
            lengths = _length(row["input_length"]), _length(row["output_length"])
            yield Arrival(round(float(row["timestamp"])) / 1000, *lengths, tuple(map(int, row.get("hash_ids") or ())))
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
            raise SlackwaterError(
                f"Line {number} of {path} must be one JSON object with timestamp (in milliseconds), "
                "input_length and output_length."
            ) from None


def _parse_timestamp(timestamp: str) -> float:
    at: datetime = parser.parse(timestamp)
    if not timestamp[:4].isdigit() and at != parser.parse(timestamp, dayfirst=True):
        raise ValueError(timestamp)
    return at.replace(tzinfo=at.tzinfo or UTC).timestamp()


def _length(value: object) -> int:
    """A count is whole, so 1.313 has a thousands separator. 374.000 could be either, and is refused."""
    text = str(value)
    if grouped := re.fullmatch(r"\d{1,3}([.,\s]\d{3})+", text):
        text = re.sub(r"\D", "", text)
    count = float(text.replace(",", "."))
    if not (count.is_integer() and 0 <= count <= _MAX_TOKENS) or (grouped and re.fullmatch(r"\d+[.,]000", grouped[0])):
        raise ValueError(value)
    return int(count)


def _spread(arrivals: list[Arrival]) -> list[Arrival]:
    """Spread requests that share a coarse timestamp evenly up to the next timestamp."""
    groups = [list(group) for _, group in groupby(arrivals, key=lambda arrival: arrival.at_s)]
    gaps = [after[0].at_s - group[0].at_s for group, after in pairwise(groups)]
    return [
        replace(arrival, at_s=arrival.at_s + gap * index / len(group))
        for group, gap in zip(groups, [*gaps, gaps[-1]], strict=True)
        for index, arrival in enumerate(group)
    ]
