"""A TCP relay on loopback whose connections can go silent, as behind a NAT that forgot them."""

import socket
import threading
from contextlib import suppress
from typing import Self

from tests.support.processes import LOOPBACK, free_port


class Relay:
    def __init__(self, target_port: int) -> None:
        self.port = free_port()
        self.connections = 0
        self._target_port = target_port
        self._silent_below = 0
        self._sockets = [socket.create_server((LOOPBACK, self.port))]

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def black_hole(self) -> None:
        """Swallow all that the open connections carry. New ones work."""
        self._silent_below = self.connections

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                pair = (
                    self._sockets[0].accept()[0],
                    socket.create_connection((LOOPBACK, self._target_port)),
                )
                self._sockets += pair
                for ends in (pair, pair[::-1]):
                    arguments = (*ends, self.connections)
                    threading.Thread(target=self._copy, args=arguments, daemon=True).start()
                self.connections += 1

    def _copy(self, source: socket.socket, target: socket.socket, number: int) -> None:
        with suppress(OSError):
            while data := source.recv(65536):
                if number >= self._silent_below:
                    target.sendall(data)
