"""Which replica should answer a sync request. Pure: the workers and their loads are passed in."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slackwater.core.requests import EncodeRequest, Request
from slackwater.store.codec import encode_text
from slackwater.store.types import Worker

_HINT_CHARACTERS = 1024
_HINT_TOKENS = 256


class Preference(NamedTuple):
    """Equal digests rank the replicas alike, on every gateway."""

    digest: bytes
    firm: bool
    """The client asked for it. A hint that we took from the prompt gives way to a much smaller difference in load."""

    @classmethod
    def of(cls, account: str, affinity: str | None, request: Request) -> "Preference":
        text = affinity or _opening(request)
        return cls(hashlib.blake2b(encode_text(f"{account} {text}")).digest(), firm=bool(affinity))


def choose(workers: Sequence[Worker], loads: Mapping[str, int], preference: Preference) -> Worker:
    """The most preferred worker that is not overloaded. `loads` has each one's sync requests, by id.

    This is rendezvous hashing: a replica that joins or leaves moves only the sessions that it gains or had. It goes by
    name, so one that restarts gets its sessions back.
    """
    least = min(loads[worker.id] for worker in workers)

    def has_room(worker: Worker) -> bool:
        load = loads[worker.id]
        if load >= worker.slots:
            return False
        return load - least <= (max(worker.slots // 4, 1) if preference.firm else least // 4)

    willing = list(filter(has_room, workers)) or [worker for worker in workers if loads[worker.id] == least]
    return max(willing, key=lambda worker: hashlib.blake2b(preference.digest + worker.name.encode()).digest())


def _opening(request: Request) -> str:
    """What the turns of a conversation have in common: for a chat, all up to the first thing that the user said."""
    if isinstance(request, EncodeRequest):
        return request.texts[0][:_HINT_CHARACTERS]
    if request.token_ids is not None:
        return str(request.token_ids[:_HINT_TOKENS])
    parts = [(request.text or "")[:_HINT_CHARACTERS]]
    for message in request.messages or ():
        parts.append(message["content"][:_HINT_CHARACTERS])
        if message["role"] == "user":
            break
    return "".join(parts)
