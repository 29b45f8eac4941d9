"""Which replica should answer a sync request. Pure: the workers and their loads are passed in."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slackwater.core.requests import EncodeRequest
from slackwater.protocol.internal import LiveRequest, TokenizerRequest
from slackwater.store.codec import encode_text
from slackwater.store.types import Worker

_HINT_CHARACTERS = 1024
_HINT_TOKENS = 256


class RoutingKey(NamedTuple):
    """The key for rendezvous hashing. Equal digests rank the replicas in the same order on every gateway."""

    digest: bytes
    explicit: bool
    """True if the client sent a session id. A key derived from the prompt tolerates much less load imbalance."""

    @classmethod
    def of(cls, account: str, affinity: str | None, request: LiveRequest) -> "RoutingKey":
        text = affinity or _prompt_prefix(request)
        return cls(hashlib.blake2b(encode_text(f"{account} {text}")).digest(), explicit=bool(affinity))


def choose_replica(workers: Sequence[Worker], loads: Mapping[str, int], routing_key: RoutingKey) -> Worker:
    """The most preferred worker that is not overloaded. `loads` has each one's sync requests, by id.

    This is rendezvous hashing: a replica that joins or leaves moves only the sessions that it gains or had. It goes by
    name, so one that restarts gets its sessions back.
    """
    least = min(loads[worker.id] for worker in workers)

    def has_room(worker: Worker) -> bool:
        load = loads[worker.id]
        if load >= worker.slots:
            return False
        return load - least <= (max(worker.slots // 4, 1) if routing_key.explicit else least // 4)

    eligible = list(filter(has_room, workers)) or [worker for worker in workers if loads[worker.id] == least]
    return max(eligible, key=lambda worker: hashlib.blake2b(routing_key.digest + worker.name.encode()).digest())


def _prompt_prefix(request: LiveRequest) -> str:
    """What the turns of a conversation have in common: for a chat, all up to the first thing that the user said."""
    if isinstance(request, TokenizerRequest):
        return str(request.body[:_HINT_CHARACTERS])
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
