"""A proxy on loopback that gives each connection 20 Mbit/s and 50 ms, in each direction.

    python -m benchmarks.slow_link OWN_PORT TARGET_PORT

A site moves its data over one connection at a time. The link has no losses and no slow start.
"""

import asyncio
import sys
import time
from contextlib import closing, suppress

_BYTES_A_SECOND, _DELAY = 20e6 / 8, 0.05


async def _carry(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    on_the_wire: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(64)

    async def deliver() -> None:
        with closing(target):
            while (item := await on_the_wire.get())[1]:
                await asyncio.sleep(item[0] - time.monotonic())
                target.write(item[1])

    delivering, free_at, piece = asyncio.create_task(deliver()), 0.0, b"."
    with suppress(ConnectionError):
        while piece:
            piece = await source.read(2**16)
            free_at = max(free_at, time.monotonic()) + len(piece) / _BYTES_A_SECOND
            await on_the_wire.put((free_at + _DELAY, piece))
        await delivering


async def _serve(own: int, target: int) -> None:
    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError):
            await asyncio.sleep(2 * _DELAY)  # TCP's handshake
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", target)
            await asyncio.gather(_carry(reader, far_writer), _carry(far_reader, writer))

    await (await asyncio.start_server(connect, "127.0.0.1", own)).serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(*map(int, sys.argv[1:])))
