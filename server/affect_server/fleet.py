"""The model versions that this orchestrator holds, and which of them a call gets.

A call keeps the versions that it was given. One that no longer takes new calls stays open until its last call ends.
While it is open, a shared lock tells all orchestrators on the repository to leave its folder in place.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable, Collection, Coroutine, Iterator, Mapping
from typing import Any, NamedTuple

from affect_server import telemetry
from affect_server.errors import BackendError, InvalidRequestError, NotLiveError
from affect_server.pinned import PinnedModel
from affect_server.repository import MODELS, Repository, architecture_of
from affect_server.routing import Route, Versions, label, members

GRACE_S = 10  # after a model has been lost this long, new calls are refused rather than kept waiting
DRAIN_S = 2
Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]
Picked = dict[str, PinnedModel]  # by unit


class _Live(NamedTuple):
    shares: dict[PinnedModel, float]
    route: Route


class Fleet:
    def __init__(self, repository: Repository, build: Callable[[str, Versions], PinnedModel], spawn: Spawn) -> None:
        self._repository = repository
        self._build, self._spawn = build, spawn
        self._open: dict[PinnedModel, contextlib.AsyncExitStack] = {}
        self._live: dict[str, _Live] = {}

    def live(self) -> list[PinnedModel]:
        return [model for each in self._live.values() for model in each.shares]

    def serving(self, unit: str) -> PinnedModel | None:
        return next(iter(self._live[unit].shares)) if unit in self._live else None

    def follows(self, unit: str, route: Route) -> bool:
        return unit in self._live and self._live[unit].route == route

    @contextlib.contextmanager
    def pick(self, models: Collection[str], pins: Mapping[str, int]) -> Iterator[Picked]:
        """For each unit of these Triton models, what the call is to run on: as pinned, or drawn by share."""
        if any(name not in MODELS and not (architecture_of(name) and name in self._live) for name in pins):
            raise InvalidRequestError(f"model_versions must have keys among {', '.join(MODELS)}")
        wanted = {name: number for name, number in pins.items() if name.partition(".")[0] in models}
        units = {unit: each.shares for unit, each in self._live.items() if set(each.route.serving) <= set(models)}
        for name, number in wanted.items():
            fitting = {
                unit: {model: shares[model] if len(found) > 1 else 1.0 for model in found}
                for unit, shares in units.items()
                if (found := [model for model in shares if _number(model, name) == number])
            }
            if not fitting:
                live = sorted({own for model in self.live() if (own := _number(model, name))})
                raise NotLiveError(f"{name} {number} is not being served with those versions; its live ones are {live}")
            units |= fitting
        picked = {unit: random.choices(list(shares), list(shares.values()))[0] for unit, shares in units.items()}
        if call := telemetry.CALL.get(None):
            call.versions.update(model.labels for model in picked.values())
        for model in picked.values():
            if model.lost_at and time.monotonic() - model.lost_at > GRACE_S:
                raise BackendError(f"{model.unit} has been lost for over {GRACE_S} s")
        for model in picked.values():
            model.call_count += 1
        try:
            yield picked
        finally:
            for model in picked.values():
                model.call_count -= 1

    async def open(self, unit: str, versions: Versions) -> PinnedModel:
        """The model, loaded and warm. Its folders must be in place."""
        for model in self._open:
            if (model.unit, model.versions) == (unit, versions):
                return model
        async with contextlib.AsyncExitStack() as stack:
            for version in members(versions):
                await stack.enter_async_context(self._repository.locked(str(version), shared=True))
            model = await asyncio.to_thread(self._build, unit, versions)
            await model.load()
            stack.push_async_callback(_stop, model, self._spawn(model.run()))
            await model.warm()
            self._open[model] = stack.pop_all()
        return model

    async def follow(self, unit: str, route: Route) -> None:
        """Send new calls where the route says."""
        models = [await self.open(unit, versions) for versions in route.live()]
        self._drop(unit)
        self._live[unit] = _Live(dict(zip(models, (1 - route.canary_share, route.canary_share), strict=False)), route)
        for model, share in self._live[unit].shares.items():
            telemetry.TRAFFIC_SHARE.labels(*model.labels).set(share)

    def keep_only(self, units: Collection[str]) -> None:
        """Drop a matcher that has no route any more. Any other unit is needed, and is reported as lost."""
        for unit in [unit for unit in self._live if unit not in units and architecture_of(unit)]:
            self._drop(unit)

    def _drop(self, unit: str) -> None:
        for model in self._live.pop(unit).shares if unit in self._live else ():
            telemetry.TRAFFIC_SHARE.remove(*model.labels)

    async def close_drained(self) -> None:
        for model in [model for model in self._open if model not in self.live() and not model.call_count]:
            await self._open.pop(model).aclose()

    async def close(self) -> None:
        await asyncio.gather(*(self._open.pop(model).aclose() for model in list(self._open)))

    def describe(self) -> str:
        return ", ".join(f"{unit} {label(each.route.serving)}" for unit, each in sorted(self._live.items()))


def _number(model: PinnedModel, name: str) -> int | None:
    """A matcher goes by its unit's name too."""
    return model.versions.get(name.partition(".")[0] if name == model.unit else name)


async def _stop(model: PinnedModel, running: asyncio.Task[None]) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(model.drain(), DRAIN_S)
    running.cancel()
    await asyncio.wait([running])
