"""Errors that name the field of a request body that caused them."""

from slackwater.core.errors import Kind, RequestError

FieldPath = tuple[str | int, ...]
"""Where a value lies in a body: `("requests", 1, "messages")`."""


def printable(text: str, limit: int = 80) -> str:
    """A client's text, short and safe enough to quote in a one-line message."""
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:limit])
    return shown + "..." if len(text) > limit else shown


def _format_path(path: FieldPath) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{printable(step, 40)}" for step in path[:8])
    return "".join(steps).removeprefix(".")


def field_error(path: FieldPath, problem: str, kind: Kind = Kind.INVALID_REQUEST) -> RequestError:
    """An error of one sentence. Its subject is the field at `path`, and `problem` is the rest, with the fix."""
    match path:
        case ():
            subject = "The body"
        case ("requests", int(index)):
            subject = f"Item {index} of `requests`"
        case ("requests", int(index), *_):
            subject = f"In item {index} of `requests`, `{_format_path(path[2:])}`"
        case _:
            subject = f"`{_format_path(path)}`"
    return RequestError(kind, f"{subject} {problem}.", _format_path(path) or None)
