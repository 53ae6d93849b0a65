"""The daemon's Prometheus metrics. Every series exists from the start, and none names a routine."""

from itertools import product
from typing import get_args

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

from wakegate.routine.routine import TargetType
from wakegate.routine.verdict import Outcome, Tier
from wakegate.store import model_calls, outlook, replicas
from wakegate.store.database import Tx

disable_created_metrics()  # type: ignore[no-untyped-call]

STATES = ("active", "paused", "disabled", "held", "failing", "deferred", "ended")
_BUCKETS = (0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 1800)

CHECKS = Counter("wakegate_checks_total", "Checks, by the tier that decided.", ["tier", "outcome"])
WAKES = Counter("wakegate_wakes_total", "Runs that ended.", ["target_type", "status"])
RETRIES = Counter("wakegate_wake_retries_total", "Failed attempts that are to be repeated.")
RESCUES = Counter("wakegate_runs_rescued_total", "Runs taken over after their lease ran out.")
LEASES_LOST = Counter("wakegate_leases_lost_total", "Results refused after an edit, a cancel or a takeover.")
DUTY_ERRORS = Counter("wakegate_duty_errors_total", "Steps of the daemon's loops that failed.")

CHECK_LAG = Histogram(
    "wakegate_check_lag_seconds", "How late each sweep's oldest check was.", buckets=_BUCKETS
)
SWEEP_DURATION = Histogram("wakegate_sweep_duration_seconds", "Tiers 0 and 1 of a batch.", buckets=_BUCKETS)
WAKE_DURATION = Histogram("wakegate_wake_duration_seconds", "One attempt to deliver.", buckets=_BUCKETS)

LAST_SWEEP = Gauge("wakegate_last_sweep_timestamp_seconds", "When this replica last looked for due routines.")
RELOAD_SUCCESS = Gauge("wakegate_settings_reload_success", "0 when the latest reload was refused.")
COST_LIMIT = Gauge("wakegate_cost_limit_usd", "max_cost_per_day; infinite when there is none.")

# Read from the store, so every replica reports the same.
ROUTINES = Gauge("wakegate_routines", "Routines.", ["state"])
DUE = Gauge("wakegate_due_routines", "Routines whose check is due or under way.")
OLDEST_DUE = Gauge("wakegate_oldest_due_check_age_seconds", "How long the oldest of them has been due.")
RUNS = Gauge(
    "wakegate_runs", "Runs that have not ended, but for those of paused and held routines.", ["status"]
)
OLDEST_PENDING = Gauge(
    "wakegate_oldest_pending_run_age_seconds", "Since the oldest pending wake was decided."
)
COST_TODAY = Gauge("wakegate_cost_today_usd", "Spent in the last 24 hours.")
REPLICAS = Gauge("wakegate_replicas", "Daemons that are running on this store.")

for _labels in product(get_args(Tier), get_args(Outcome)):
    CHECKS.labels(*_labels)
for _labels in product(get_args(TargetType), ("Success", "Failed", "Cancelled")):
    WAKES.labels(*_labels)


def read_gauges(tx: Tx) -> None:
    backlog = outlook.backlog(tx)
    for state in STATES:
        ROUTINES.labels(state).set(backlog.states.get(state, 0))
    DUE.set(backlog.due)
    OLDEST_DUE.set((tx.now - (backlog.due_since or tx.now)).total_seconds())
    RUNS.labels("Pending").set(backlog.pending)
    RUNS.labels("Running").set(backlog.running)
    OLDEST_PENDING.set((tx.now - (backlog.pending_since or tx.now)).total_seconds())
    COST_TODAY.set(model_calls.cost_today(tx))
    REPLICAS.set(replicas.count_alive(tx))
