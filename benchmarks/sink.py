"""The no-op target, in a process of its own. It notes when each wake came, and for which routine."""

import json
import sys
import time
from pathlib import Path
from urllib.request import urlopen

from tests.support.server import Server


def own_process(module, *arguments):
    return [
        "env",
        f"PYTHONPATH={Path(__file__).parents[1]}",
        sys.executable,
        "-m",
        module,
        *map(str, arguments),
    ]


class Sink(Server):
    account = {}

    def command(self):
        return own_process(__name__, self.port)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/"

    def take(self, at_least=0):
        """The (time, routine name) of each wake since the last call, once there are enough."""
        with urlopen(f"{self.url}?at_least={at_least}", timeout=600) as response:
            return json.load(response)

    def expect(self, names, taken=()):
        """Fail unless exactly these routines were woken, once each."""
        woken = sorted(name for _, name in (*taken, *self.take(len(names) - len(taken))))
        assert woken == sorted(map(str, names)), f"{len(woken)} routines woke, and {len(names)} should have"


def serve(port):
    import asyncio

    import uvloop
    from aiohttp import web

    wakes, arrived = [], asyncio.Event()

    async def answer(request):
        if request.method == "POST":
            body = await request.read()
            wakes.append((time.time(), json.loads(body)["routine"]["name"]))
            arrived.set()
            return web.Response(status=204)
        while len(wakes) < int(request.query["at_least"]):
            arrived.clear()
            await arrived.wait()
        taken, wakes[:] = wakes[:], []
        return web.json_response(taken)

    async def main():
        await asyncio.get_running_loop().create_server(
            web.Server(answer, access_log=None), "127.0.0.1", port, backlog=1024
        )
        await asyncio.Event().wait()

    uvloop.run(main())


if __name__ == "__main__":
    serve(int(sys.argv[1]))
