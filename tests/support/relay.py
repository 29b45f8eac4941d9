"""A TCP relay on loopback that acts at a chosen point of what a server sends."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress


class Relay:
    """Listens on `HOST`, and passes each connection on to the same port of 127.0.0.1."""

    HOST = "127.0.0.2"

    def __init__(self, port: int) -> None:
        self.received = 0
        """Bytes from the server so far."""
        self._port, self._trigger, self._lock = port, None, threading.Lock()
        self._listener = socket.create_server((self.HOST, port))
        threading.Thread(target=self._accept, daemon=True).start()

    def after(self, size: int, action: Callable[[], object]) -> None:
        """Call `action` once the server has sent `size` more bytes, before they are passed on."""
        self._trigger = self.received + size, action

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._port)) as server:
            threading.Thread(target=self._pump, args=(client, server, lambda _: None), daemon=True).start()
            self._pump(server, client, self._count)

    def _pump(self, source: socket.socket, sink: socket.socket, on_data: Callable[[int], None]) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 18):
                on_data(len(data))
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def _count(self, size: int) -> None:
        with self._lock:
            self.received += size
            if self._trigger and self.received >= self._trigger[0]:
                (_, action), self._trigger = self._trigger, None
                action()

    def __enter__(self) -> "Relay":
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
