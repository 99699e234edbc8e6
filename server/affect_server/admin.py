"""`AdminService`: wire messages to and from `Swaps`."""

import asyncio
from collections.abc import Awaitable

from affect.v1 import admin_service_pb2 as pb
from affect.v1 import admin_service_pb2_grpc as pb_grpc
from affect_server.edge import Context
from affect_server.errors import AffectError, InvalidRequestError
from affect_server.repository import PARTS, Manifest
from affect_server.routing import NEW, Routing, Version, members
from affect_server.swaps import Swaps
from affect_server.versions import read_manifest


class AdminService(pb_grpc.AdminServiceServicer):
    def __init__(self, swaps: Swaps) -> None:
        self._swaps = swaps
        self._repository = swaps.repository

    async def ListModels(self, request: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        routing = Routing.of(self._repository)
        return pb.ListModelsResponse(versions=[self._describe(routing, each) for each in self._swaps.stored()])

    async def PublishModel(self, request: pb.PublishModelRequest, context: Context) -> pb.PublishModelResponse:
        given, models = dict(sorted(request.model_versions.items())), self._swaps.models
        if not given or not set(given) <= set(models) or (len(given) > 1 and not set(given) <= set(PARTS)):
            raise InvalidRequestError(f"model_versions must name one of {', '.join(models)}, or several ECCRG parts")
        if not 0 <= request.canary_share <= 1:
            raise InvalidRequestError(f"canary_share must be from 0 to 1; got {request.canary_share}")
        share = request.canary_share if request.HasField("canary_share") else None
        return pb.PublishModelResponse(versions=await self._live(self._swaps.publish(given, share, request.force)))

    async def RollBackModel(self, request: pb.RollBackModelRequest, context: Context) -> pb.RollBackModelResponse:
        return pb.RollBackModelResponse(versions=await self._live(self._swaps.roll_back(request.model)))

    async def _live(self, change: Awaitable[str]) -> list[pb.ModelVersion]:
        """Make the change, even if the caller goes, and describe the unit that it names."""
        unit = await asyncio.shield(change)
        routing = Routing.of(self._repository)
        live = dict.fromkeys(each for versions in routing.routes[unit].live() for each in members(versions))
        return [self._describe(routing, each) for each in live]

    def _describe(self, routing: Routing, version: Version) -> pb.ModelVersion:
        note = routing.note(version)
        row = pb.ModelVersion(model=version.model, version=version.number, detail=self._summary(version))
        for route in routing.routes.values():
            if version in members(route.canary or {}):
                row.state, row.share = pb.VERSION_STATE_CANARY, route.canary_share
            if version in members(route.serving):
                row.state, row.share = pb.VERSION_STATE_SERVING, row.share + 1 - route.canary_share
        if row.state:
            return row
        if note == NEW:
            row.state = pb.VERSION_STATE_NEW
        elif note:
            row.state, row.detail = pb.VERSION_STATE_REFUSED, note
        else:
            row.state = pb.VERSION_STATE_DRAINING if self._repository.is_in_place(version) else pb.VERSION_STATE_RETIRED
        return row

    def _summary(self, version: Version) -> str:
        try:
            manifest = read_manifest(version.model, self._repository.find(*version))
        except (AffectError, OSError) as error:
            return str(error)
        kind = (
            f"backbone {manifest.backbone}"
            if isinstance(manifest, Manifest)
            else manifest.architecture or manifest.language
        )
        return ", ".join(str(part) for part in (manifest.base_model, manifest.precision, kind) if part)
