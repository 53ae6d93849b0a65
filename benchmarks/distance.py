"""A loopback proxy that puts a server some milliseconds away."""

import asyncio
import sys

from benchmarks.sink import own_process
from tests.support.server import Server


class Distance(Server):
    account = {}

    def __init__(self, far_port, round_trip):
        self.far_port, self.round_trip = far_port, round_trip

    def command(self):
        return own_process(__name__, self.port, self.far_port, self.round_trip / 2)


async def serve(port, far_port, delay):
    loop = asyncio.get_running_loop()

    async def carry(reader, writer):
        while data := await reader.read(1 << 20):
            loop.call_later(delay, writer.write, data)
        loop.call_later(delay, writer.close)

    async def connect(near_reader, near_writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", far_port)
        await asyncio.gather(carry(near_reader, far_writer), carry(far_reader, near_writer))

    await (await asyncio.start_server(connect, "127.0.0.1", port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
