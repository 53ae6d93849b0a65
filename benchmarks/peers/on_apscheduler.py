"""APScheduler doing the same work: `gate|cron DATABASE SINK JOBS`. Prints the seconds that it took."""

import json
import sys
import threading
import time
from datetime import UTC, datetime
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psycopg
from apscheduler.events import EVENT_JOB_ERROR, EVENT_JOB_EXECUTED
from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore
from apscheduler.schedulers.background import BackgroundScheduler

WORK, DATABASE, SINK, JOBS = sys.argv[1:]
own = threading.local()


def cron(owner):
    if not hasattr(own, "http"):
        own.http = HTTPConnection(urlsplit(SINK).netloc)
    own.http.request("POST", "/", json.dumps({"routine": {"name": str(owner)}}).encode())
    own.http.getresponse().read()


def gate(owner):
    if not hasattr(own, "database"):
        own.database = psycopg.connect(DATABASE, autocommit=True)
    run = own.database.execute
    [seen] = run("SELECT seen FROM cursors WHERE owner_id = %s", (owner,)).fetchone()
    count = "SELECT count(*), now() FROM tasks WHERE owner_id = %s AND status <> 'Done' AND updated_at > %s"
    changed, now = run(count, (owner, seen)).fetchone()
    run("UPDATE cursors SET seen = %s WHERE owner_id = %s", (now, owner))
    if changed:
        cron(owner)


def main():
    store = SQLAlchemyJobStore(DATABASE.replace("postgresql:", "postgresql+psycopg:"))
    scheduler = BackgroundScheduler(
        jobstores={"default": store}, job_defaults={"misfire_grace_time": None}, timezone=UTC
    )
    finished = threading.Semaphore(0)
    scheduler.add_listener(lambda _: finished.release(), EVENT_JOB_EXECUTED | EVENT_JOB_ERROR)
    scheduler.start(paused=True)
    store.remove_all_jobs()
    for owner in range(int(JOBS)):
        scheduler.add_job(
            f"__main__:{WORK}", "cron", (owner,), month=1, day=1, next_run_time=datetime.now(UTC)
        )
    started = time.monotonic()
    scheduler.resume()
    for _ in range(int(JOBS)):
        finished.acquire()
    print(time.monotonic() - started)
    scheduler.shutdown()


main()
