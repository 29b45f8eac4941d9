"""What pydantic and zod write for their common types, each as the field `x` of an object. See zod/generate.cjs."""

import collections
import dataclasses
import datetime as dt
import enum
import ipaddress
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypeVar

import pydantic
from pydantic import BaseModel, ConfigDict, Discriminator, Field, RootModel, Tag, create_model
from typing_extensions import TypedDict

T = TypeVar("T")
Colour = enum.StrEnum("Colour", ["red", "green"])
Level = enum.IntEnum("Level", ["low", "high"])
Month = enum.StrEnum("Month", ["jan", "feb", "mar", "apr", "may", "jun"])
Cat = create_model("Cat", kind=Literal["cat"], purrs=bool)
Dog = create_model("Dog", kind=Literal["dog"], barks=bool)
Owl = create_model("Owl", kind=(Literal["owl"], "owl"), old=(bool, False))
Bat = create_model("Bat", kind=(Literal["bat", "fox"], "bat"), old=(bool, False))
Point = dataclasses.make_dataclass("Point", [("a", int), ("b", float, 0.0)])


class Pair(NamedTuple):
    a: int
    b: str = ""


class Movie(TypedDict):
    title: str
    year: NotRequired[int]


class Tree(BaseModel):
    leaf: bool
    children: list["Tree"] = Field(default=[], max_length=2)


class Page(BaseModel, Generic[T]):
    items: list[T]


class Sum(BaseModel):
    kind: Literal["sum"] = "sum"
    of: Annotated["Sum | Owl", Field(discriminator="kind", description="What is summed.")]


_NAMED = """AnyUrl AnyHttpUrl HttpUrl FileUrl WebsocketUrl PostgresDsn RedisDsn IPvAnyAddress IPvAnyInterface
IPvAnyNetwork UUID1 UUID4 UUID5 UUID7 FilePath DirectoryPath NewPath SecretStr SecretBytes Base64Str Base64Bytes
Base64UrlStr ByteSize PositiveInt NegativeInt NonNegativeInt NonPositiveInt PositiveFloat NegativeFloat FiniteFloat
StrictInt StrictStr StrictBool PastDate FutureDate PastDatetime AwareDatetime NaiveDatetime JsonValue ImportString"""
_TYPES: list[Any] = [
    *(getattr(pydantic, name) for name in _NAMED.split()),
    *(str, int, float, bool, bytes, complex, type(None), Any, Decimal, Fraction, Path, uuid.UUID, re.Pattern),
    *(dt.date, dt.time, dt.datetime, dt.timedelta),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, ipaddress.IPv6Interface),
    *(Colour, Level, Literal["a"], Literal["a", 1, None], Literal[True]),
    *(list, list[int], list[Cat], list[list[str]], Sequence[str], collections.deque[int]),
    *(tuple, tuple[()], tuple[int, str], tuple[float, ...], Pair),
    *(set[int], set[str], frozenset[bool], set[Colour], set[Month], set[Literal["a", "b"]]),
    *(dict, dict[str, Any], dict[str, int], dict[int, str], dict[str, Cat], Mapping[str, list[int]]),
    *(dict[Literal["a", "b"], bool], dict[Colour, Cat], dict[uuid.UUID, int], dict[dt.date, float]),
    *(collections.Counter[str], collections.defaultdict[str, int], collections.OrderedDict[str, bool]),
    dict[Annotated[str, Field(pattern="^k")], bool],
    dict[Annotated[str, Field(min_length=1, max_length=3)], bool],
    *(int | str, str | None, Decimal | None, Cat | None, Cat | Dog, Owl | Bat, list[Cat | Dog] | str),
    *(Annotated[union, Field(discriminator="kind")] for union in (Cat | Dog, Owl | Bat, Cat | Owl | Bat)),
    Annotated[Cat | Dog, Field(discriminator="kind")] | None,
    Annotated[Annotated[Cat, Tag("cat")] | Annotated[Owl, Tag("owl")], Discriminator(lambda value: value["kind"])],
    *(Cat, Point, Movie, Tree, Sum, Page[int], RootModel[list[int]], pydantic.Json[list[int]]),
    create_model("Empty"),
    create_model("Loose", __config__=ConfigDict(extra="allow"), a=bool),
    create_model("Closed", __config__=ConfigDict(extra="forbid"), a=bool),
    create_model("Kitten", __base__=Cat, age=(int, Field(1, alias="ageInWeeks", deprecated=True, examples=[3]))),
    Annotated[Cat, Field(description="A cat.")],
    Annotated[int, Field(ge=1, le=10)],
    Annotated[int, Field(gt=0, multiple_of=5)],
    Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    Annotated[float, Field(gt=0, lt=1)],
    Annotated[float, Field(multiple_of=0.25)],
    Annotated[Decimal, Field(ge=0, max_digits=5, decimal_places=2)],
    Annotated[str, Field(min_length=2, max_length=5)],
    Annotated[str, Field(pattern=r"^[\w.-]+@\w+\.[a-z]{2,3}$")],
    Annotated[str, Field(pattern=re.compile(r"\A(?=.*\d)\w{4,8}\Z"))],
    Annotated[bytes, Field(max_length=4)],
    Annotated[list[int], Field(min_length=1, max_length=3)],
    Annotated[set[Colour], Field(min_length=1)],
    Annotated[dict[str, int], Field(min_length=1, max_length=2)],
    Annotated[dict[Colour, int], Field(max_length=2)],
    # `EmailStr` and `NameEmail` write these, but need another package to be imported.
    *(Annotated[str, Field(json_schema_extra={"format": name})] for name in ("email", "name-email")),
]


def pydantic_schemas() -> dict[str, dict[str, Any]]:
    by_text: dict[str, str] = {}
    for kind in _TYPES:
        for mode in ("validation", "serialization"):
            schema = create_model("Answer", x=kind).model_json_schema(mode=mode)
            by_text.setdefault(json.dumps(schema), f"pydantic {len(by_text)} {mode} {kind}")
    return {name: json.loads(text) for text, name in by_text.items()}


def zod_schemas() -> dict[str, dict[str, Any]]:
    lines = Path(__file__).with_name("zod").joinpath("schemas.jsonl").read_text(encoding="utf-8").splitlines()
    return {entry["name"]: entry["schema"] for entry in map(json.loads, lines)}
