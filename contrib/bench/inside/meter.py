"""meter.py IP PORT TARGET_PORT: passes HTTP on to another port, and counts it.

A connection to the port after PORT gets the requests, the bytes sent and the bytes received so far.
"""

import asyncio
import sys
from collections import Counter
from contextlib import closing, suppress

counts: Counter[str] = Counter()


async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, direction: str) -> None:
    with closing(writer), suppress(ConnectionError):
        while data := await reader.read(1 << 16):
            counts[direction] += len(data)
            counts["requests"] += data.count(b" HTTP/1.1\r\n")
            writer.write(data)
            await writer.drain()


async def send_counts(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    writer.write(f"{counts['requests']} {counts['sent']} {counts['received']}\n".encode())
    writer.close()


async def main(ip: str, port: str, target_port: str) -> None:
    async def relay(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection(ip, int(target_port))
        await asyncio.gather(copy(from_client, to_server, "sent"), copy(from_server, to_client, "received"))

    async with (
        await asyncio.start_server(relay, ip, int(port)),
        await asyncio.start_server(send_counts, ip, int(port) + 1),
    ):
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
