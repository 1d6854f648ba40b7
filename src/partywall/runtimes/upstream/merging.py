"""Runs a job's choices as one stream. Each is read only as fast as the merged stream is."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import TypeVar

Item = TypeVar("Item")


def merged(streams: Sequence[AsyncGenerator[Item, None]]) -> AsyncGenerator[Item, None]:
    """The first error ends them all, and so does closing the result."""
    return streams[0] if len(streams) == 1 else _interleaved(streams)


async def _interleaved(streams: Sequence[AsyncGenerator[Item, None]]) -> AsyncGenerator[Item, None]:
    arrivals: asyncio.Queue[tuple[Item] | Exception | None] = asyncio.Queue(len(streams))

    async def pump(stream: AsyncGenerator[Item, None]) -> None:
        try:
            async with aclosing(stream):
                async for item in stream:
                    await arrivals.put((item,))
        except Exception as error:
            await arrivals.put(error)
        else:
            await arrivals.put(None)

    pumps = [asyncio.create_task(pump(stream)) for stream in streams]
    try:
        for _ in streams:
            while (arrival := await arrivals.get()) is not None:
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival[0]
    finally:
        for task in pumps:
            task.cancel()
        await asyncio.wait(pumps)
