"""The real servers that the protocol kinds talk to."""

import signal
import subprocess
import sys
from pathlib import Path

from temporalio import workflow
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from tests.support.server import Server
from tests.support.tools import need

HERE = Path(__file__).parent


class Script(Server):
    account = {}
    stop_signal = signal.SIGKILL

    def __init__(self, name):
        self.argv = [sys.executable, str(HERE / name)]

    def command(self):
        return [*self.argv, str(self.port)]

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"


class Temporal(Server):
    account = {}
    stop_signal = signal.SIGKILL

    def __init__(self):
        self.program = need("temporal", "micromamba install -c conda-forge temporalio-cli")

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def command(self):
        return [self.program, "server", "start-dev", "--headless", "--ip=127.0.0.1", f"--port={self.port}"]

    def ready(self):
        describe = [
            self.program,
            "operator",
            "namespace",
            "describe",
            "-n=default",
            "--address",
            self.address,
        ]
        return super().ready() and subprocess.run(describe, capture_output=True).returncode == 0

    async def worker(self):
        client = await Client.connect(self.address)
        return Worker(
            client, task_queue="desk", workflows=[Triage], workflow_runner=UnsandboxedWorkflowRunner()
        )


@workflow.defn
class Triage:
    released = False

    @workflow.signal
    def release(self):
        self.released = True

    @workflow.run
    async def run(self, envelope: dict) -> dict:
        if envelope["message"] == "wait":
            await workflow.wait_condition(lambda: self.released)
        if envelope["message"] in ("fail", "give up"):
            run = workflow.info().run_id
            raise ApplicationError(f"out of ink in {run}", non_retryable=envelope["message"] == "give up")
        return {"summary": workflow.info().workflow_id, "resumeState": {"run": workflow.info().run_id}}
