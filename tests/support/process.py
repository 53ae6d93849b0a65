"""`wakegate` as a process of its own, forked from one that has done the imports, which take a second."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from multiprocessing.connection import wait

_PRELOADED = ("cli.main", "cli.daemon", "web.app", "web.api.app", "sources.registry", "targets.registry")
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        __name__,
        "alembic",
        "psycopg",
        "sqlglot.dialects.postgres",
        "sqlglot.dialects.sqlite",
        *(f"wakegate.{each}" for each in _PRELOADED),
    ]
)
_REAPING = threading.Lock()  # multiprocessing lets only one thread read an exit status


class Command:
    """Like `subprocess.Popen`. Its output is appended to two files, which may be the same.

    `anew` starts a new interpreter, as users do, for whatever measures time or memory.
    """

    def __init__(self, arguments, folder, environment, stdout, stderr, anew):
        self.args = [sys.executable, "-m", "wakegate", *map(str, arguments)]
        given = (self.args, folder, os.environ | environment, stdout, stderr, anew)
        for output in (stdout, stderr):
            output.touch()
        self._process = _FORKS.Process(target=_become, args=given)
        with _REAPING:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _REAPING:
            return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        if self.poll() is None and not wait([self._process.sentinel], timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _become(command, folder, environment, stdout, stderr, anew):
    os.chdir(folder)
    for number, path in enumerate((os.devnull, stdout, stderr)):
        os.dup2(opened := os.open(path, os.O_RDWR | os.O_APPEND), number)
        os.close(opened)
    # Python reads its own variables only as it starts.
    if anew or any(name.startswith("PYTHON") for name, _ in environment.items() ^ os.environ.items()):
        os.execve(command[0], command, environment)
    os.environ.clear()
    os.environ.update(environment)
    time.tzset()
    sys.argv, sys.path[0] = command[2:], str(folder)

    from wakegate.cli.main import main

    main()
