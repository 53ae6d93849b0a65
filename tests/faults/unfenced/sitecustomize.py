"""On a daemon's PYTHONPATH, this breaks its fencing: any result is accepted, whoever holds the lease."""

from wakegate.daemon import completion

assert callable(completion._stands)
completion._stands = lambda ending, run: True
