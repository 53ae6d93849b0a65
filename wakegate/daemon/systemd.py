"""The sd_notify protocol: one datagram a message."""

import os
import socket
from contextlib import suppress


def notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(
                message.encode(), socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address
            )


def watchdog_seconds() -> float | None:
    """How often systemd must hear that the daemon is well, if it asks."""
    microseconds = int(os.environ.get("WATCHDOG_USEC") or 0)
    return microseconds / 1e6 or None
