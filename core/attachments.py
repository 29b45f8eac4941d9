"""The servers that `--attach` names."""

from dataclasses import dataclass, field
from urllib.parse import parse_qs, urlsplit

from slackwater.core.addresses import parse_url
from slackwater.core.errors import RequestError, StartupError
from slackwater.core.settings import Settings


@dataclass(frozen=True, slots=True)
class Attachment:
    name: str
    root: str
    """The server's URL, without /v1."""
    model: str | None = None
    """The server's own name for the model, where it has several."""
    key: str | None = field(default=None, repr=False)


def attachments(settings: Settings) -> list[Attachment]:
    names = {entry.partition("=")[0] for entry in settings.attach}
    named = {name: key for name, _, key in (entry.partition("=") for entry in settings.attach_key) if name in names}
    # A NAME=KEY whose name is not attached here is ignored. A bare KEY may end in base64 padding.
    shared = [entry for entry in settings.attach_key if "=" not in entry.rstrip("=")]
    if len(shared) > 1:
        raise StartupError("--attach-key takes one KEY for all attached servers, and NAME=KEY for each that differs.")
    found = []
    for entry in settings.attach:
        name, _, url = entry.partition("=")
        try:
            parse_url(url, "--attach")
        except RequestError as error:
            raise StartupError(f"The URL of {error}") from None
        if "@" in (parts := urlsplit(url)).netloc:
            raise StartupError("The URL of `--attach` must hold no password; give the key with --attach-key.")
        if name in settings.model:
            raise StartupError(f"{name} is both a --model and an --attach; give one of them another name.")
        root = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
        model = parse_qs(parts.query).get("model")
        found.append(
            Attachment(name, root, model[0] if model else None, named.get(name, shared[0] if shared else None))
        )
    return list(dict.fromkeys(found))
