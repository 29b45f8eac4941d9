"""Runs native code on users' input in processes that the kernel ends at a limit of CPU time or memory.

A thread could not be stopped, and its memory would be ours. A fork server builds an object once, and each sandbox is a
fork of that server that calls the object's methods. So a sandbox starts in about a millisecond.
"""

import os
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from slackwater.engine.framing import FrameDecoder, frame

_NICENESS = 5  # A sandbox that computes for long then takes at most a quarter of a core from the model.
_PAGE_BYTES, _TICKS_PER_S = os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_CLK_TCK")


class ResourceUsage(NamedTuple):
    cpu_s: float = 0.0
    memory_bytes: int = 0


def _usage(pid: int) -> ResourceUsage:
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return ResourceUsage((int(fields[11]) + int(fields[12])) / _TICKS_PER_S, int(fields[21]) * _PAGE_BYTES)


class Sandbox:
    """The caller's end of one sandbox. Only `call` ever waits for it."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._sock, self._decoder, self._unsent = sock, FrameDecoder(), bytearray()
        self._pid: int | None = None
        self._bytes_at_start = 0
        self.alive = True

    @property
    def started(self) -> bool:
        """False for a sandbox that has died means that its fork server is broken."""
        return self._pid is not None

    def fileno(self) -> int:
        return self._sock.fileno()

    def send(self, cpu_s: float, method: str, *arguments: object) -> None:
        """Have a method called, with `cpu_s` of CPU time. What it returns is a reply, unless that is None."""
        self._unsent += frame((cpu_s, method, arguments))
        self._flush()

    def receive(self) -> list[Any]:
        """The replies that have arrived, in the order of the calls. Once it has died, `alive` turns False."""
        self._flush()
        replies: list[Any] = []
        with suppress(BlockingIOError):
            with suppress(ConnectionError):
                while data := self._sock.recv(1 << 18):
                    replies += self._decoder.feed(data)
            self.alive = False
        if replies and self._pid is None:
            self._pid, self._bytes_at_start = replies.pop(0)
        return replies

    def call(self, cpu_s: float, method: str, *arguments: object) -> Any:
        """Wait for the method's reply. None if the sandbox died first."""
        self.send(cpu_s, method, *arguments)
        while not (replies := self.receive()) and self.alive:
            poller = select.poll()
            poller.register(self, select.POLLIN | select.POLLOUT * bool(self._unsent))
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

    def _signal(self, number: signal.Signals) -> None:
        if self.alive and self._pid is not None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def _flush(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            while self._unsent:
                del self._unsent[: self._sock.send(self._unsent)]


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
        with theirs, self._lock:
            if self._process.poll() is not None:
                self._sock.close()
                self._start()
            with suppress(ConnectionError):  # The sandbox is then dead from the start.
                socket.send_fds(self._sock, [b"fork"], [theirs.fileno()])
        return Sandbox(ours)

    def close(self) -> None:
        self._sock.close()
        self._process.kill()
        self._process.wait()


def _run_fork_server() -> None:
    """It ends when the process that started it does, and takes its sandboxes with it, since they may be paused."""
    requests = socket.socket(fileno=0)
    ((memory_bytes, factory, arguments),) = FrameDecoder().feed(requests.recv(1 << 16))
    handler = factory(*arguments)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the sandboxes.
    with suppress(ConnectionError):
        while fds := socket.recv_fds(requests, 4, 1)[1]:
            with socket.socket(fileno=fds[0]) as sock:
                if not os.fork():
                    requests.close()
                    _run_sandbox(sock, handler, memory_bytes)
    os.killpg(os.getpid(), signal.SIGKILL)


def _run_sandbox(sock: socket.socket, handler: object, memory_bytes: int) -> NoReturn:
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # What native code prints as it aborts may quote its input.
        os.nice(_NICENESS)
        data_bytes = int(Path("/proc/self/statm").read_bytes().split()[5]) * _PAGE_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (data_bytes + memory_bytes,) * 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        sock.sendall(frame((os.getpid(), _usage(os.getpid()).memory_bytes)))
        decoder = FrameDecoder()
        while data := sock.recv(1 << 18):
            for cpu_s, method, arguments in decoder.feed(data):
                signal.setitimer(signal.ITIMER_PROF, cpu_s)  # Its signal has no handler, so it ends the process.
                if (reply := getattr(handler, method)(*arguments)) is not None:
                    sock.sendall(frame(reply))
                signal.setitimer(signal.ITIMER_PROF, 0)
    finally:
        os._exit(0)


if __name__ == "__main__":
    _run_fork_server()
