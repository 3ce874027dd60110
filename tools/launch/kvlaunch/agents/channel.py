"""The connection between the launcher and an agent."""

import contextlib
import json
import os
import socket
import struct
import threading
from multiprocessing import AuthenticationError, connection
from typing import Any

Message = dict[str, Any]

HANDSHAKE_SECONDS = 30
_MAX_MESSAGE_BYTES = 64 << 20
# A host that has vanished is given up after 10 + 3 * 5 s.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPCNT: 3, socket.TCP_KEEPINTVL: 5}


class Channel:
    """Carries JSON objects, each with a "kind". It never carries a command or the secret."""

    def __init__(self, link: socket.socket) -> None:
        link.setblocking(True)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            link.setsockopt(socket.IPPROTO_TCP, option, value)
        self._link = link
        self._frames = connection.Connection(os.dup(link.fileno()))
        self._sending = threading.Lock()

    def authenticate(self, secret: bytes, *, as_agent: bool) -> bool:
        """Whether the other end knows the secret too."""
        steps = [connection.deliver_challenge, connection.answer_challenge]
        try:
            self._limit_reads(HANDSHAKE_SECONDS)
            for step in reversed(steps) if as_agent else steps:
                step(self._frames, secret)
            self._limit_reads(0)
        # Before Python 3.12, a malformed challenge fails an assertion.
        except (OSError, EOFError, AuthenticationError, AssertionError):
            return False
        return True

    def send(self, kind: str, **fields: object) -> None:
        """A broken channel shows in `receive`."""
        with self._sending, contextlib.suppress(OSError):
            self._frames.send_bytes(json.dumps({"kind": kind, **fields}).encode())

    def receive(self) -> Message | None:
        """None once the other end has gone."""
        try:
            message: Message = json.loads(self._frames.recv_bytes(_MAX_MESSAGE_BYTES))
        except (OSError, EOFError):
            return None
        return message

    def close(self) -> None:
        with self._sending:
            self._frames.close()
            self._link.close()

    def _limit_reads(self, seconds: int) -> None:
        self._link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))
