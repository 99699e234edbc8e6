"""Changes which versions serve, and the life of a version.

1. It arrives: in a model folder, where it is taken up once Triton is asked to load it or a service starts; or on the
   shelf, from `affectserve models publish`.
2. Under the repository's routing lock it is tried: its folder is checked, it is loaded and warmed beside the serving
   version, and the two are compared on the quality probe.
3. If it passes, the routing file names it, and every orchestrator follows that. If not, it goes to the shelf with the
   reason. The note is written before the trial, so a version that kills its orchestrator is not tried again.
4. Once another has taken its place and its last call has ended, it goes to the shelf and Triton unloads it.
"""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import AsyncIterator, Collection, Sequence

from affect_server import placing, telemetry
from affect_server.errors import AffectError, BackendError, RefusedError
from affect_server.fleet import Fleet
from affect_server.quality import POOR, Probe, check_index, check_quality
from affect_server.rdr.encoders import Retriever
from affect_server.repository import Repository
from affect_server.routing import CUT_SHORT, NEW, Route, Routing, Version, Versions, label, members
from affect_server.tasks import to_the_end
from affect_server.triton import Triton, answering, worth_asking
from affect_server.versions import resolve

EVERY_S = 0.5
Indexes = dict[Triton, dict[Version, str]]
logger = logging.getLogger(__name__)


class Swaps:
    def __init__(
        self,
        repository: Repository,
        tritons: Sequence[Triton],
        fleet: Fleet,
        models: Collection[str],
        probes: Sequence[Probe],
    ) -> None:
        self.repository, self.models = repository, models
        self._tritons, self._fleet = tritons, fleet
        self._probes = probes
        self._turn = asyncio.Lock()  # to open or close anything in the fleet

    async def start(self) -> None:
        """Serve what the routing says, then try whatever is new."""
        async with self._changing() as routing:
            found = placing.arrivals(self.repository, routing, self.models)
            try:
                await self._start(routing)
            except BaseException:  # the cause may be a setting, so the next start tries them again
                for version in found:
                    if routing.note(version):
                        self.repository.place(*version)
                raise

    async def _start(self, routing: Routing) -> None:
        self._set_aside(routing, self.models)
        with contextlib.suppress(AffectError):  # a new version may be just what is needed
            await self._follow(routing)
        await self._adopt(routing, [each for each in routing.noted() if each.model in self.models], only_newer=True)
        await self._follow(routing)
        for model in self.models:
            if model not in {version.model for version in routing.live()}:
                newest = Version(model, self.repository.stored(model)[-1])
                raise AffectError(f"{newest} in {self.repository.root} cannot be served: {routing.note(newest)}")

    async def run(self) -> None:
        logged = ""
        while True:
            await asyncio.sleep(EVERY_S)
            try:
                await self._keep_up()
                logged = ""
            except (AffectError, OSError) as error:
                if logged != (logged := str(error)):
                    logger.warning("cannot keep up with the model repository: %s", error)

    async def publish(self, given: Versions, canary_share: float | None, force: bool) -> str:
        """Returns the unit that changed, or raises `RefusedError`, as `roll_back` does."""
        async with self._changing() as routing:
            return await self._switch(routing, given, canary_share, force)

    async def roll_back(self, name: str) -> str:
        """The unit of this name or with this model, or without a name any; of several, the one that changed last."""
        async with self._changing() as routing:
            routes = {unit: own for unit, own in self._own(routing).items() if name in ("", unit, *own.serving)}
            if not routes:
                raise RefusedError(f"the model must be one of {', '.join(self._own(routing))}")
            unit = max(routes, key=lambda unit: routes[unit].changed_at)
            if not (route := routes[unit].rolled_back()):
                raise RefusedError(f"{unit} has no canary and no earlier version to go back to")
            await self._try(routing, unit, route.serving, force=True)
            await self._set(routing, unit, route)
            return unit

    async def _keep_up(self) -> None:
        repository, indexes = self.repository, await self._indexes()
        routing = Routing.of(repository)
        whole = all(repository.is_in_place(each) for each in routing.live() if each.model in self.models)
        whole &= set(self.stored()) >= {each for each in routing.noted() if each.model in self.models}
        if not whole or self._asked_for(routing, indexes) or placing.unwanted(repository, routing, self.models):
            async with self._changing() as routing:
                await self._adopt(routing, self._asked_for(routing, indexes), only_newer=False)
        else:
            await self._unload_shelved(routing, indexes)
        async with self._turn:
            await self._fleet.close_drained()
            await self._follow(Routing.of(repository))

    def _asked_for(self, routing: Routing, indexes: Indexes) -> list[Version]:
        """Arrivals that a Triton has loaded, or has failed to."""
        return [
            each
            for each in placing.arrivals(self.repository, routing, self.models)
            if "READY" in (states := [index.get(each) for index in indexes.values()])
            or ("UNAVAILABLE" in states and placing.is_quiet(self.repository, each))
        ]

    @contextlib.asynccontextmanager
    async def _changing(self) -> AsyncIterator[Routing]:
        async with self._turn, self.repository.locked("routing"):
            routing = Routing.of(self.repository)
            for version in placing.arrivals(self.repository, routing, self.models):
                if self.repository.clear_shelf(*version):
                    self._forget(routing, version)
                routing.notes.pop(str(version), None)
            self._repair(routing)
            try:
                yield routing
            finally:
                if routing != Routing.of(self.repository):
                    routing.save(self.repository.state)
            await self._tidy(routing)

    async def _tidy(self, routing: Routing, refused: Collection[Version] = ()) -> None:
        await self._fleet.close_drained()
        placing.shelve_unused(self.repository, {*refused, *placing.unwanted(self.repository, routing, self.models)})
        with contextlib.suppress(AffectError):  # `run` tries again, and reports it
            await self._unload_shelved(routing, await self._indexes())

    async def _indexes(self) -> Indexes:
        indexes: Indexes = {}
        for triton in worth_asking(self._tritons):
            with self._sparing_the_others():
                indexes[triton] = await triton.index()
        return indexes

    async def _unload_shelved(self, routing: Routing, indexes: Indexes) -> None:
        for triton, index in indexes.items():
            with self._sparing_the_others():
                await placing.unload_shelved(self.repository, routing, triton, index, self.models)

    def _sparing_the_others(self) -> contextlib.suppress:
        """One Triton's trouble must not hold up the rest. Its replicas report it."""
        return contextlib.suppress(*[BackendError] if len(self._tritons) > 1 else [])

    def _own(self, routing: Routing) -> dict[str, Route]:
        return {unit: route for unit, route in routing.routes.items() if set(route.serving) <= set(self.models)}

    def stored(self) -> list[Version]:
        return [Version(model, number) for model in self.models for number in self.repository.stored(model)]

    async def _follow(self, routing: Routing) -> None:
        self._fleet.keep_only(routing.routes)
        routes = {unit: route for unit, route in self._own(routing).items() if not self._fleet.follows(unit, route)}
        await to_the_end(map(self._fleet.follow, routes, routes.values(), strict=True))

    def _set_aside(self, routing: Routing, models: Collection[str], but: Collection[Version] = ()) -> None:
        """Clear the way for a load. Arrivals wait on the shelf, for a later trial."""
        others = set(placing.in_place(self.repository, models)) - routing.live() - set(but)
        routing.notes.update({str(version): routing.note(version) for version in others})
        routing.save(self.repository.state)
        placing.shelve_unused(self.repository, others)

    def _repair(self, routing: Routing) -> None:
        """Go back from versions whose folders were taken away. A model left with nothing has all its versions tried."""
        stored = self.stored()
        for version in routing.noted():
            if version.model in self.models and version not in stored:
                self._forget(routing, version)
        for version in stored:
            if version in routing.live():
                self.repository.place(*version)
            elif version.model not in {each.model for each in routing.live()} and POOR not in routing.note(version):
                routing.notes[str(version)] = NEW

    def _forget(self, routing: Routing, version: Version) -> None:
        routing.notes.pop(str(version), None)
        for unit, route in self._own(routing).items():
            earlier = [each for each in route.earlier if version not in members(each)]
            if version in members(route.serving):
                logger.warning("%s is gone, so %s goes back to what it served before", version, unit)
                del routing.routes[unit]
                routing.routes.update({unit: Route(earlier[-1], earlier=earlier[:-1])} if earlier else {})
            elif version in members(route.canary or {}):
                routing.routes[unit] = Route(route.serving, earlier=earlier)
            else:
                routing.routes[unit] = dataclasses.replace(route, earlier=earlier)

    async def _adopt(self, routing: Routing, found: Sequence[Version], only_newer: bool) -> None:
        """Serve the newest untried version of each unit that passes. Older ones are kept for rollbacks."""
        settled = set(routing.routes) if only_newer else set()
        for version in sorted(found, key=lambda each: (each.model != "ecc_layer", -each.number)):
            if routing.note(version) != NEW:
                continue
            with contextlib.suppress(RefusedError):
                unit, versions = await self._resolve(routing, dict([version]))
                if unit in settled and version.number < routing.routes[unit].serving[version.model]:
                    routing.notes.update({str(each): "" for each in members(versions) if routing.note(each) == NEW})
                    routing.routes[unit].earlier.insert(0, versions)
                else:
                    await self._switch(routing, versions, None, force=False)
                    settled.add(unit)

    async def _resolve(self, routing: Routing, given: Versions) -> tuple[str, Versions]:
        async with self._judging(routing, given):
            return resolve(self.repository, routing, given)

    async def _switch(self, routing: Routing, given: Versions, canary_share: float | None, force: bool) -> str:
        unit, versions = await self._resolve(routing, given)
        route = routing.routes.get(unit)
        if canary_share is not None and (not route or route.serving == versions):
            raise RefusedError(f"a canary of {unit} needs another version to serve beside it")
        await self._try(routing, unit, versions, force)
        if not route:
            await self._set(routing, unit, Route(versions))
        elif canary_share is None:
            await self._set(routing, unit, route.published(versions))
        else:
            await self._set(routing, unit, route.with_canary(versions, canary_share))
        return unit

    async def _try(self, routing: Routing, unit: str, versions: Versions, force: bool) -> None:
        if unit in routing.routes and versions in routing.routes[unit].live():
            return
        newcomers = set(members(versions)) - routing.live()
        async with self._judging(routing, versions):
            routing.notes.update({str(each): CUT_SHORT for each in newcomers if routing.note(each)})
            self._set_aside(routing, versions, but=newcomers)
            for version in newcomers:
                self.repository.place(*version)
            model = await self._fleet.open(unit, versions)
            if isinstance(model, Retriever):
                await check_index(model)
            if not force and (serving := self._fleet.serving(unit)):
                await check_quality(model, serving, self._probes)
        routing.notes.update(dict.fromkeys(map(str, newcomers), ""))
        for version in newcomers:
            telemetry.TRIALS.labels(version.model, "passed").inc()

    @contextlib.asynccontextmanager
    async def _judging(self, routing: Routing, versions: Versions) -> AsyncIterator[None]:
        """Any failure refuses the versions, since a damaged file can raise anything. A retired one stays retired."""
        refused = set(members(versions)).intersection(self.stored()) - routing.live()
        unproven = [str(each) for each in refused if routing.note(each)]
        try:
            yield
        except asyncio.CancelledError:
            routing.notes.update(dict.fromkeys(unproven, NEW))
            raise
        except Exception as error:
            reason = str(error) if isinstance(error, AffectError) else repr(error)
            routing.notes.update(dict.fromkeys(unproven, reason if await answering(self._tritons) else NEW))
            names = ", ".join(map(str, members(versions)))
            logger.warning("refused %s: %s", names, reason)
            for version in refused:
                telemetry.TRIALS.labels(version.model, "refused").inc()
            await self._tidy(routing, refused)
            raise RefusedError(f"refused {names}: {reason}") from error

    async def _set(self, routing: Routing, unit: str, route: Route) -> None:
        routing.routes[unit] = route
        routing.save(self.repository.state)
        await self._fleet.follow(unit, route)
        canary = f", and {label(route.canary)} gets {route.canary_share:.0%}" if route.canary else ""
        logger.info("%s %s serves%s", unit, label(route.serving), canary)
