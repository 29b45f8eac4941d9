"""Runs native code on users' input in processes that the kernel ends at a limit of CPU time or memory.

A thread could not be stopped, and its memory would be ours. A fork server builds an object once, and each sandbox is a
fork of that server that calls the object's methods. So a sandbox starts in about a millisecond.
"""

import mmap
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, Full, LifoQueue
from typing import Any, NamedTuple, NoReturn

from slackwater.engine.framing import FrameDecoder, frame

_NICENESS = 5  # A sandbox that computes for long then takes at most a quarter of a core from the model.
_PAGE_BYTES, _TICKS_PER_S = os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_CLK_TCK")
_RECENT_REPLIES = 512
_REUSED_BELOW_BYTES = 16 << 20  # A pool's sandbox that has grown past this is ended, which gives its memory back.
_HOLD_REPLIES_S = 0.002  # A long batch of calls is answered in parts, so that its first replies can be used.


class ResourceUsage(NamedTuple):
    cpu_s: float = 0.0
    memory_bytes: int = 0


def _usage(pid: int) -> ResourceUsage:
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return ResourceUsage((int(fields[11]) + int(fields[12])) / _TICKS_PER_S, int(fields[21]) * _PAGE_BYTES)


class _RecentReplies:
    """Bytes that were sent before go as their number: a grammar mask takes 16 KB, and a schema has few distinct ones.

    Each end has one of these. They stay in step because they see the same replies in the same order.
    """

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}
        self._replies: list[bytes] = []

    def encode(self, reply: bytes | str) -> bytes | str | int:
        if isinstance(reply, bytes):
            if reply in self._numbers:
                return self._numbers[reply]
            if len(self._numbers) == _RECENT_REPLIES:
                self._numbers.clear()
            self._numbers[reply] = len(self._numbers)
        return reply

    def decode(self, reply: bytes | str | int) -> bytes | str:
        if isinstance(reply, int):
            return self._replies[reply]
        if isinstance(reply, bytes):
            if len(self._replies) == _RECENT_REPLIES:
                self._replies.clear()
            self._replies.append(reply)
        return reply


class Sandbox:
    """The caller's end of one sandbox. Only `call` ever waits for it."""

    def __init__(self, sock: socket.socket, progress_fd: int) -> None:
        """In the file `progress_fd`, the sandbox counts the replies that it has computed."""
        sock.setblocking(False)
        self._sock, self._decoder, self._unsent = sock, FrameDecoder(), bytearray()
        self._calls: list[tuple[float, str, tuple[object, ...]]] = []
        self._recent, self._progress_fd, self._received = _RecentReplies(), progress_fd, 0
        self._pid: int | None = None
        self._bytes_at_start = 0
        self.alive = True

    @property
    def started(self) -> bool:
        """False for a sandbox that has died means that its fork server is broken."""
        return self._pid is not None

    @property
    def has_unsent(self) -> bool:
        """Whether `flush` has more to send, once the socket takes it."""
        return bool(self._unsent)

    def fileno(self) -> int:
        return self._sock.fileno()

    def send(self, cpu_s: float, method: str, *arguments: object) -> None:
        """Have a method called after the next `flush`, with `cpu_s` of CPU time. Bytes or a string are its reply."""
        self._calls.append((cpu_s, method, arguments))

    def flush(self) -> None:
        """Send the calls as one message, or as much of it as the socket takes now."""
        if self._calls:
            self._unsent += frame(self._calls)
            self._calls = []
        if self._unsent:
            with suppress(BlockingIOError, ConnectionError):
                while self._unsent:
                    del self._unsent[: self._sock.send(self._unsent)]

    def receive(self) -> list[Any]:
        """The replies that have arrived, in the order of the calls. Once it has died, `alive` turns False."""
        self.flush()
        messages: list[Any] = []
        with suppress(BlockingIOError):
            with suppress(ConnectionError):
                while data := self._sock.recv(1 << 18):
                    messages += self._decoder.feed(data)
            self.alive = False
        if messages and self._pid is None:
            self._pid, self._bytes_at_start = messages.pop(0)
        replies = [self._recent.decode(reply) for message in messages for reply in message]
        self._received += len(replies)
        return replies

    def replies_in_transit(self) -> int:
        """How many replies it has computed that `receive` has not returned. The next call is the one that it is in."""
        return int.from_bytes(os.pread(self._progress_fd, 8, 0), sys.byteorder) - self._received

    def call(self, cpu_s: float, method: str, *arguments: object) -> Any:
        """Wait for the method's reply. None if the sandbox died first."""
        self.send(cpu_s, method, *arguments)
        while not (replies := self.receive()) and self.alive:
            poller = select.poll()
            poller.register(self, select.POLLIN | select.POLLOUT * self.has_unsent)
            poller.poll()
        return replies[0] if replies else None

    def usage(self) -> ResourceUsage:
        """The memory is what it has taken since it was forked."""
        with suppress(OSError):
            if self._pid is not None:
                cpu_s, memory_bytes = _usage(self._pid)
                return ResourceUsage(cpu_s, max(memory_bytes - self._bytes_at_start, 0))
        return ResourceUsage()

    def lower_priority(self) -> None:
        with suppress(OSError):
            if self._pid is not None:
                os.sched_setscheduler(self._pid, os.SCHED_IDLE, os.sched_param(0))

    def pause(self) -> None:
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def close(self) -> None:
        """End it, whatever it is doing."""
        self.receive()  # The id of a process that has died may be another's by now.
        self._signal(signal.SIGKILL)
        self.alive = False
        self._sock.close()
        os.close(self._progress_fd)

    def _signal(self, number: signal.Signals) -> None:
        if self.alive and self._pid is not None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)


class ForkServer:
    def __init__(self, memory_bytes: int, factory: Callable[..., object], *arguments: object) -> None:
        """Sandboxes call the methods of `factory(*arguments)`, and each may take `memory_bytes` more than that has."""
        self._setup = frame((memory_bytes, factory, arguments))
        self._lock = threading.Lock()
        self._start()

    def _start(self) -> None:
        self._sock, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__], stdin=theirs.fileno(), process_group=0
            )
        self._sock.send(self._setup)

    def fork(self) -> Sandbox:
        ours, theirs = socket.socketpair()
        os.ftruncate(progress_fd := os.memfd_create("sandbox-progress"), 8)
        with theirs, self._lock:
            if self._process.poll() is not None:
                self._sock.close()
                self._start()
            with suppress(ConnectionError):  # The sandbox is then dead from the start.
                socket.send_fds(self._sock, [b"fork"], [theirs.fileno(), progress_fd])
        return Sandbox(ours, progress_fd)

    def close(self) -> None:
        self._sock.close()
        self._process.kill()
        self._process.wait()


class SandboxPool:
    """Keeps two sandboxes of a fork server for reuse. Any thread may use it."""

    def __init__(self, server: ForkServer) -> None:
        self._server = server
        self._idle: LifoQueue[Sandbox] = LifoQueue(2)

    @contextmanager
    def borrow(self) -> Iterator[Sandbox]:
        """Receive the reply to every call before leaving the block, unless by an exception."""
        sandbox, kept = self._take(), False
        try:
            yield sandbox
            if sandbox.alive and sandbox.usage().memory_bytes < _REUSED_BELOW_BYTES:
                with suppress(Full):
                    self._idle.put_nowait(sandbox)
                    kept = True
        finally:
            if not kept:
                sandbox.close()

    def _take(self) -> Sandbox:
        with suppress(Empty):
            sandbox = self._idle.get_nowait()
            sandbox.receive()
            if sandbox.alive:
                return sandbox
            sandbox.close()
        return self._server.fork()


def _run_fork_server() -> None:
    """It ends when the process that started it does, and takes its sandboxes with it, since they may be paused."""
    requests = socket.socket(fileno=0)
    ((memory_bytes, factory, arguments),) = FrameDecoder().feed(requests.recv(1 << 16))
    handler = factory(*arguments)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the sandboxes.
    with suppress(ConnectionError):
        while fds := socket.recv_fds(requests, 4, 2)[1]:
            with socket.socket(fileno=fds[0]) as sock:
                if not os.fork():
                    requests.close()
                    _run_sandbox(sock, fds[1], handler, memory_bytes)
            os.close(fds[1])
    os.killpg(os.getpid(), signal.SIGKILL)


def _run_sandbox(sock: socket.socket, progress_fd: int, handler: object, memory_bytes: int) -> NoReturn:
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # What native code prints as it aborts may quote its input.
        os.nice(_NICENESS)
        data_bytes = int(Path("/proc/self/statm").read_bytes().split()[5]) * _PAGE_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (data_bytes + memory_bytes,) * 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        sock.sendall(frame((os.getpid(), _usage(os.getpid()).memory_bytes)))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)  # The caller may read only once in a step.
        _serve(sock, memoryview(mmap.mmap(progress_fd, 8)).cast("q"), handler)
    finally:
        os._exit(0)


def _serve(sock: socket.socket, progress: memoryview, handler: object) -> None:
    decoder, recent = FrameDecoder(), _RecentReplies()
    while data := sock.recv(1 << 18):
        replies, send_at = [], time.monotonic() + _HOLD_REPLIES_S
        for cpu_s, method, arguments in (call for calls in decoder.feed(data) for call in calls):
            signal.setitimer(signal.ITIMER_PROF, cpu_s)  # Its signal has no handler, so it ends the process.
            if (reply := getattr(handler, method)(*arguments)) is not None:
                replies.append(recent.encode(reply))
                progress[0] += 1
                if time.monotonic() >= send_at:
                    sock.sendall(frame(replies))
                    replies, send_at = [], time.monotonic() + _HOLD_REPLIES_S
        signal.setitimer(signal.ITIMER_PROF, 0)
        if replies:
            sock.sendall(frame(replies))


if __name__ == "__main__":
    _run_fork_server()
