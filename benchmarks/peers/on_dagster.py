"""A Dagster sensor that looks as often as Dagster lets it, and calls the sink itself in place of a run."""

import json
import os
from urllib.request import urlopen

import dagster
import psycopg


@dagster.sensor(minimum_interval_seconds=1, default_status=dagster.DefaultSensorStatus.RUNNING)
def changed_tasks(context):
    with psycopg.connect(os.environ["DATABASE"]) as database:
        [now] = database.execute("SELECT now()::text").fetchone()
        since = (
            "SELECT owner_id FROM tasks WHERE updated_at > %s::timestamptz AND updated_at <= %s::timestamptz"
        )
        owners = database.execute(since, (context.cursor or now, now)).fetchall()
    for [owner] in owners if context.cursor else [["started"]]:
        urlopen(os.environ["SINK"], json.dumps({"routine": {"name": str(owner)}}).encode()).close()
    context.update_cursor(now)


definitions = dagster.Definitions(sensors=[changed_tasks])
