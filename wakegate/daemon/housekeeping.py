"""The periodic duties. Every replica does them, and none gets in another's way."""

import time
from datetime import timedelta

from wakegate.daemon.courier import known_targets
from wakegate.daemon.parts import Parts
from wakegate.store import conversations, model_calls, replicas, retention, routines, runs

LONGEST_PRUNE_SECONDS = 30


def free_stranded(parts: Parts, replica_id: str) -> None:
    """Release the routines that wait for a run that will never end."""
    with parts.store.begin() as tx:
        routines.edit(tx, ("live_run_id",), dict.fromkeys(runs.routines_left_waiting(tx), (None,)))
        # No replica has their target any more. The intake holds them, and says so.
        served = {*known_targets(parts.settings), *replicas.names_of_others(tx, replica_id)}
        routines.reconsider(tx, runs.routines_waiting_for_others(tx, served))


def prune(parts: Parts) -> None:
    keep, deadline = parts.settings.retention, time.monotonic() + LONGEST_PRUNE_SECONDS
    more = True
    while more and time.monotonic() < deadline:
        with parts.store.begin() as tx:
            calls = model_calls.prune(tx, tx.now - timedelta(days=keep.days), retention.BATCH)
            conversations.prune_orphans(tx)
            more = retention.prune(tx, keep) or calls >= retention.BATCH
