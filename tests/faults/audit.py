"""The checker: what the agent was sent, against what the tables hold. Checks yield broken promises."""

from collections import defaultdict


class Audit:
    def __init__(self, workload):
        install = self.install = workload.install
        self.workload = workload
        # In this order, so that every run that was read as a success has its request here.
        self.runs = install.sql(
            "SELECT id::text, routine_id::text, status, result_summary "
            "FROM user_routine_run ORDER BY created_at"
        )
        self.bodies, self.wakes = defaultdict(set), {}
        for request in list(install.receiver.requests):
            envelope = request.envelope
            self.bodies[envelope["wakeId"]].add(request.body)
            self.wakes[envelope["wakeId"]] = envelope

    def everything(self):
        return [*self.stuck(), *self.missed(), *self.repeated(), *self.stale()]

    def _successes(self, routine):
        runs = (run for run in self.runs if run["routine_id"] == routine and run["status"] == "Success")
        return [(run, self.wakes[run["id"]]) for run in runs if run["id"] in self.wakes]

    def stuck(self):
        for run in self.runs:
            if run["status"] != "Success":
                yield f"stuck: run {run['id']} is {run['status']}"
            elif run["id"] not in self.wakes:
                yield f"stuck: run {run['id']} counts as a success but was never delivered"
        for row in self.install.sql(
            "SELECT name, state, last_error FROM routine_status WHERE state <> 'active'"
        ):
            yield f"stuck: {row}"

    def missed(self):
        """An agent that applied each wake to a copy of its lane must end up with the lane itself."""
        for routine, (table, lane) in self.workload.routines.items():
            copy = {}
            for _, wake in self._successes(routine):
                delta = wake["deltas"]["items"]
                copy |= {row["id"]: row["version"] for row in delta["sampleRecords"]}
                for key in delta["removedKeys"]:
                    copy.pop(key, None)
            rows = self.install.sql(f"SELECT id, version FROM {table} WHERE lane = {lane}")
            if wrong := copy.items() ^ {(row["id"], row["version"]) for row in rows}:
                yield f"missed: {table} {lane} differs from the agent's copy in {sorted(wrong)[:5]}"
        heard = {(w["routine"]["id"], s["dedupeKey"]) for w in self.wakes.values() for s in w["signals"]}
        for routine, key in self.workload.signals - heard:
            yield f"missed: signal {key} of routine {routine}"

    def repeated(self):
        carriers, recorded = defaultdict(list), {run["id"] for run in self.runs}
        for wake_id, wake in self.wakes.items():
            if len(self.bodies[wake_id]) > 1:
                yield f"repeated: wake {wake_id} was sent with {len(self.bodies[wake_id])} bodies"
            if wake_id not in recorded:
                yield f"repeated: wake {wake_id} was sent but has no run"
            for row in wake["deltas"]["items"]["sampleRecords"]:
                carriers[wake["routine"]["name"], f"row {row['id']}, version {row['version']}"].append(
                    wake_id
                )
            for signal in wake["signals"]:
                carriers[wake["routine"]["name"], f"signal {signal['dedupeKey']}"].append(wake_id)
        for (routine, change), wake_ids in carriers.items():
            if len(wake_ids) > 1:
                yield f"repeated: {change} reached {routine} under {wake_ids}"

    def stale(self):
        """Each wake carries the state from the very reply that is on record for the wake before it."""
        for routine in self.workload.routines:
            expected = {}
            for count, (run, wake) in enumerate(self._successes(routine), 1):
                if (wake["resumeState"] or {}) != expected:
                    yield f"stale: wake {run['id']} carried {wake['resumeState']}, not {expected}"
                    break
                expected = {"count": count, "mark": run["result_summary"]}
