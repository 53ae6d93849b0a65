"""Two replicas under a steady load; what they use must level off: `make soak ARGS="--minutes 60"`."""

import argparse
import json
import sys
import tempfile
import time
from contextlib import closing, redirect_stdout
from pathlib import Path

from tests.faults.workload import Workload
from tests.support.daemon import Install
from tests.support.postgres import Postgres
from tests.support.receiver import Receiver

SAMPLE_SECONDS = 10
# Small, so that the history is full within the first quarter.
RETENTION = {
    "runs_per_routine": 40,
    "checks_per_routine": 40,
    "signals_per_routine": 20,
    "prune_every_seconds": 15,
}
# By unit: how far the last quarter's peak may pass the second quarter's, as a factor and then an amount.
SLACK = {"MB": (1.05, 0), "files": (1, 10), "connections": (1, 6), "rows": (1.2, 50), "kB": (1.3, 128)}


def sample(install, replicas):
    found = {}
    for number, replica in enumerate(replicas, 1):
        replica.ready()
        found[f"replica {number}", "MB"] = replica.metric("process_resident_memory_bytes") / 1e6
        found[f"replica {number}", "files"] = replica.metric("process_open_fds")
    connected = "SELECT pid FROM pg_stat_activity WHERE application_name LIKE 'wakegate%'"
    found["database", "connections"] = len(install.sql(connected))
    tables = """SELECT relid::regclass::text AS name, pg_total_relation_size(relid) / 1000 AS size
                FROM pg_stat_user_tables WHERE schemaname <> 'public' ORDER BY 1"""
    for table in install.sql(tables):
        found[table["name"], "rows"] = install.sql(f"SELECT count(*) AS n FROM {table['name']}")[0]["n"]
        found[table["name"], "kB"] = table["size"]
    return found


def soak(folder, seconds):
    with (
        Postgres(durable=True) as postgres,
        Receiver() as receiver,
        closing(Install(folder, postgres.create_database(), receiver)) as install,
    ):
        # Runs that count towards an hourly limit are kept for that hour, so most wakes come by cron.
        workload = Workload(install, seed=1, trigger={"debounceSeconds": 90, "maxWaitSeconds": 90}, limits={})
        install.configure(retention=RETENTION)
        replicas, samples, end = [install.start(), install.start()], [], time.monotonic() + seconds
        with workload, (folder / "samples.jsonl").open("w", buffering=1) as record:
            while time.monotonic() < end:
                time.sleep(SAMPLE_SECONDS)
                samples.append(sample(install, replicas))
                print(json.dumps({" ".join(key): value for key, value in samples[-1].items()}), file=record)
        checks = sum(replica.metric("wakegate_checks_total") for replica in replicas)
        wakes = sum(replica.metric("wakegate_wakes_total", status="Success") for replica in replicas)
    writes, signals = next(workload.writes), len(workload.signals)
    work = f"{writes} writes, {signals} signals, {checks:.0f} checks, {wakes:.0f} wakes"
    assert wakes > seconds, f"too little was done to judge: {work}"
    return samples, work


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    arguments, folder = parser.parse_args(), Path(tempfile.mkdtemp("-soak"))
    print(f"logs and samples in {folder}", flush=True)
    with (folder / "tails.log").open("w") as tails, redirect_stdout(tails):
        samples, work = soak(folder, arguments.minutes * 60)
    print(f"{work}\nThe peak of each quarter:")
    quarters, grown = [samples[len(samples) * n // 4 : len(samples) * (n + 1) // 4] for n in range(4)], False
    for name, unit in samples[-1]:
        peaks, (factor, amount) = [max(each[name, unit] for each in part) for part in quarters], SLACK[unit]
        grown |= (grows := peaks[3] > peaks[1] * factor + amount)
        print(f"{name:<24}{unit:<12}", *(f"{peak:8.0f}" for peak in peaks), "GROWS" if grows else "")
    sys.exit(grown)


if __name__ == "__main__":
    main()
