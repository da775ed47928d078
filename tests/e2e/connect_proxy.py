"""An HTTP proxy that tunnels to one server. It prints its port, and then each request."""

import asyncio
import sys
from urllib.parse import urlsplit


async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while data := await reader.read(1 << 16):
        writer.write(data)
        await writer.drain()
    writer.close()


async def tunnel(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    head = await reader.readuntil(b"\r\n\r\n")
    print(head.decode().splitlines()[0], flush=True)
    server = urlsplit(sys.argv[1])
    far_reader, far_writer = await asyncio.open_connection(server.hostname, server.port or 443)
    writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
    await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer), return_exceptions=True)


async def main() -> None:
    proxy = await asyncio.start_server(tunnel, "127.0.0.1", 0)
    print(proxy.sockets[0].getsockname()[1], flush=True)
    await proxy.serve_forever()


asyncio.run(main())
