"""What wakegate costs when it is idle, when it starts, and to those who write a captured table."""

import os
import re
import subprocess
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.rig import Data
from tests.support.postgres import program

IDLE_SECONDS = 10


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def megabytes(process, kind="VmRSS"):
    """Its memory now, or with "VmHWM" at its peak."""
    return int(re.search(rf"{kind}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


def idle(rig):
    data, shares = Data(owners=100_000), []
    with rig.wakegate(data) as site:
        site.add_many(range(data.owners))
        daemon = site.start()
        site.taken_in()
        site.sql("VACUUM ANALYZE")
        site.add("ticker", cron_expression="*/10 * * * * *")
        rig.sink.expect(["ticker"])
        for _ in range(rig.rounds):
            before = cpu_seconds(daemon)
            time.sleep(IDLE_SECONDS)
            shares.append(100 * (cpu_seconds(daemon) - before) / IDLE_SECONDS)
        memory = megabytes(daemon)
        daemon.stop()
        daemon = site.start()
        time.sleep(IDLE_SECONDS)
        afresh = megabytes(daemon)
    assert {name for _, name in rig.sink.take(rig.rounds * IDLE_SECONDS // 10 - 1)} == {"ticker"}
    yield Figure("idle, CPU", "% of a core", shares, 1, at_most=True)
    yield Figure("idle, memory, after a restart", "MB", [afresh], 200, at_most=True)
    yield Figure("idle, memory, after taking in 100,000 routines", "MB", [memory], 200, at_most=True)


def _seconds(site, *arguments):
    started = time.monotonic()
    site.command(*arguments)
    return time.monotonic() - started


def start(rig):
    data, times = Data(), defaultdict(list)
    for _ in range(rig.rounds):
        for mode in ("watermark", "capture"):
            with rig.wakegate(data, capture=mode == "capture") as site:
                site.add_many(range(1000))
                times["--help"].append(_seconds(site, "--help"))
                times["list"].append(_seconds(site, "list", "--limit", 1000))
                site.add_many(range(1000, data.owners))
                site.make_due()
                site.sql("CHECKPOINT")
                times[mode].append(_seconds(site, "run", "--once"))
                assert not site.sql("SELECT 1 FROM user_routine WHERE last_outcome IS DISTINCT FROM 'skip'")
    yield Figure("start, --help", "s", times["--help"], 0.3, at_most=True)
    yield Figure("start, list of 1,000 routines", "s", times["list"], 1, at_most=True)
    for mode in ("watermark", "capture"):
        yield Figure(
            f"start, first sweep of 10,000 unseen routines, {mode}", "s", times[mode], 10, at_most=True
        )


def _commits_a_second(site, data, clients):
    script = site.folder / "update.sql"
    update = "UPDATE tasks SET priority = priority + 1, updated_at = now() WHERE id = :id;"
    script.write_text(f"\\set id random(1, {data.rows})\n{update}")
    command = [program("pgbench"), "-n", "-f", script, "-c", str(clients), "-T", "1", site.url]
    return float(
        re.search(
            r"tps = ([\d.]+)", subprocess.run(command, check=True, capture_output=True, text=True).stdout
        )[1]
    )


def writers(rig):
    data, rates = Data(), defaultdict(list)
    with rig.wakegate(data) as plain, rig.wakegate(data, capture=True) as captured:
        for site in (plain, captured):
            for _ in range(8):
                _commits_a_second(site, data, 4)
        # In short turns, since the disk's pace drifts.
        for _ in range(4 * rig.rounds):
            for clients in (1, 4):
                for site in (plain, captured):
                    rates[clients, site].append(_commits_a_second(site, data, clients))
        for _ in range(rig.rounds):
            for site in (plain, captured):
                site.vacuum("tasks")
                started = time.monotonic()
                site.sql("UPDATE tasks SET priority = priority + 1 WHERE id <= 100000")
                rates["bulk", site].append(time.monotonic() - started)
    ours, without = rates["bulk", captured], rates["bulk", plain]
    yield Figure("writers, an UPDATE of 100,000 rows", "s", ours, 2, without, "no triggers", at_most=True)
    for clients in (1, 4):
        ours, without = rates[clients, captured], rates[clients, plain]
        yield Figure(f"writers, {clients} at a time", "commits/s", ours, 0.85, without, "no triggers")
