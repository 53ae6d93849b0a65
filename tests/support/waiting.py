"""Waiting on conditions, so that no test depends on the machine's speed."""

import random
import socket
import time


def eventually(condition, timeout=30, interval=0.05):
    """Return the first true value of `condition()`. A failed assertion in it counts as "not yet"."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            value = condition()
            assert value, f"still {value!r} after {timeout} s"
            return value
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        time.sleep(interval)


def free_port():
    """A free loopback port below the ephemeral range, so no client takes it while its server restarts."""
    while True:
        port = random.SystemRandom().randrange(12000, 32000)
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
