"""The fields of an attached server's answer that Slackwater does not know, and how those of a stream add up."""

from dataclasses import dataclass, field
from typing import Any

Fields = dict[str, Any]


@dataclass(frozen=True, slots=True)
class ExtraFields:
    """By their place in an OpenAI completion."""

    response: Fields = field(default_factory=dict)
    choice: Fields = field(default_factory=dict)
    message: Fields = field(default_factory=dict)
    usage: Fields = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.response or self.choice or self.message or self.usage)

    def extend(self, later: "ExtraFields") -> None:
        """Add the next part of the same choice. A choice's lists grow, and so do a message's lists and strings."""
        self.response.update(later.response)
        _extend(self.choice, later.choice, (list,))
        _extend(self.message, later.message, (list, str))
        self.usage.update(later.usage)


def _extend(total: Fields, later: Fields, growing: tuple[type, ...]) -> None:
    for name, value in later.items():
        kind = type(value)
        if (kind is dict or kind in growing) and type(total.get(name)) is not kind:
            total[name] = kind()
        if kind is dict:
            _extend(total[name], value, growing)
        elif kind in growing:
            total[name] += value
        else:
            total[name] = value


def add_usage(total: Fields, other: Fields) -> Fields:
    """The usage details of two choices together. Counts are summed, but the first choice's prompt stands for both."""
    summed = dict(other | total)
    for name in total.keys() & other.keys():
        if name.startswith("prompt"):
            continue
        if type(total[name]) is type(other[name]) is dict:
            summed[name] = add_usage(total[name], other[name])
        elif type(total[name]) is type(other[name]) is int:
            summed[name] = total[name] + other[name]
    return summed
