"""A private server process: its own folder and loopback port, gone when its `with` block ends."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support.waiting import eventually, free_port, listening


def _unprivileged():
    """Database servers refuse to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


class Server:
    """A subclass gives `command`, and may give `prepare` and `ready`."""

    stop_signal = signal.SIGTERM
    account = _unprivileged()

    def __enter__(self):
        self.port = free_port()
        self.process = None
        self.folder = Path(tempfile.mkdtemp(prefix=f"wakegate-{type(self).__name__.lower()}-"))
        self.log = self.folder / "server.log"
        try:
            if self.account:
                os.chown(self.folder, self.account["user"], self.account["group"])
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def prepare(self):
        """Fill the folder, once, before the first start."""

    def command(self):
        raise NotImplementedError

    def ready(self):
        return listening(self.port)

    def run(self, *argv):
        """Run a set-up program as the server's user."""
        done = subprocess.run(argv, cwd=self.folder, capture_output=True, text=True, **self.account)
        if done.returncode:
            raise RuntimeError(f"{argv[0]} failed:\n{done.stdout}{done.stderr}")

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command(), cwd=self.folder, stdout=log, stderr=log, **self.account
            )
        eventually(lambda: self.process.poll() is not None or self.ready(), timeout=120)
        if self.process.poll() is not None:
            raise RuntimeError(f"{type(self).__name__} did not start:\n{self.log.read_text()[-4000:]}")

    def stop(self, how=None):
        if self.process:
            self.process.send_signal(how or self.stop_signal)
            self.process.wait()
            self.process = None

    def restart(self, how=None):
        self.stop(how)
        self.start()
