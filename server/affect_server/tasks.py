"""Ways to wait for work, where asyncio's own would leave some behind or hold up the loop."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence

BRIEF_CHARACTERS = 8192  # a couple of milliseconds to tokenise


async def together[T](work: Iterable[Awaitable[T]]) -> list[T]:
    """If one fails, the rest are cancelled."""
    tasks = list(map(asyncio.ensure_future, work))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def to_the_end(work: Iterable[Awaitable[object]]) -> None:
    """If one fails, the rest finish before its error is raised."""
    for outcome in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome


async def reading[T](texts: Sequence[str], tokenise: Callable[[], T]) -> T:
    """In a thread, if the texts are long."""
    return await asyncio.to_thread(tokenise) if sum(map(len, texts)) > BRIEF_CHARACTERS else tokenise()
