"""A grammar worker whose grammar says how it misbehaves. A sandbox imports this file, so it imports little."""

import time
from pathlib import Path

VOCABULARY = 203


class ScriptedGrammar:
    """It allows only the token whose id is the length of the output so far.

    A grammar is "WHAT ID POSITION ARGUMENT": at that position of that request, `spin`, `grow` by some megabytes,
    `fail`, or `wait` for a file. With the position -1, it happens while compiling.
    """

    def __init__(self):
        self._lengths, self._held = {}, []

    def compile(self, grammar):
        self._what, request_id, position, self._argument = [*grammar.split(), "", "", ""][:4]
        self._where = request_id, position
        if position == "-1":
            self._misbehave()

    def mask(self, request_id, new_token_ids):
        length = self._lengths[request_id] = self._lengths.get(request_id, 0) + len(new_token_ids)
        failure = self._misbehave() if self._where == (str(request_id), str(length)) else None
        return failure or (1 << length).to_bytes(VOCABULARY // 8 + 1, "little")

    def remove(self, request_id):
        self._lengths.pop(request_id, None)

    def _misbehave(self):
        while self._what == "spin":
            pass
        while self._what == "wait" and not Path(self._argument).exists():
            time.sleep(0.002)
        if self._what == "grow":
            self._held.append(b"x" * (int(self._argument) << 20))
        return "scripted" if self._what == "fail" else None
