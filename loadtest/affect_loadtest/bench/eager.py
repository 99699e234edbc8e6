"""The retrieval flow's peer: the same flow on the same checkpoints, in one process, in eager fp32 PyTorch.

Whatever is waiting for a model runs as one batch, even from different calls, and the generators keep a KV cache.
"""

import asyncio
import itertools
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers import TopPLogitsWarper

from affect_loadtest.bench.retrieval import Round
from affect_server import units
from affect_server.backend.sampling import GREEDY_BELOW
from affect_server.client import AsyncClient
from affect_server.errors import AffectError
from affect_server.fleet import Fleet
from affect_server.pinned import PinnedModel
from affect_server.prompt import Column
from affect_server.rdr.generator import LIMITS, Generator
from affect_server.reply import Reply
from affect_server.repository import ENSEMBLE, Repository
from affect_server.routing import Routing, Version, Versions
from affect_server.service import AffectService, ServiceSettings
from affect_training.rdr import component


class EagerFlow:
    def __init__(self, root: Path, checkpoints: Path) -> None:
        self._repository, self.runner = Repository(root), asyncio.Runner()
        loaded = [component.load(path.parent) for path in checkpoints.glob(f"*/{component.ComponentConfig.FILE}")]
        self._models = {
            f"matcher.{own.architecture}" if own.model == "matcher" else own.model: model for model, own in loaded
        }
        self.client = self.runner.run(self._open())

    def play(self, work: Round) -> float:
        return self.runner.run(work.run(self.client))

    async def _open(self) -> AsyncClient:
        """A client whose calls go straight to the service's methods."""
        fleet = Fleet(self._repository, self._build, asyncio.create_task)
        for unit, route in Routing.of(self._repository).routes.items():
            if unit != ENSEMBLE:
                await fleet.follow(unit, route)
        service, context = (
            AffectService(fleet, ["retrieve"], ServiceSettings()),
            SimpleNamespace(time_remaining=lambda: None),
        )

        def method(path: str, **_: object) -> Any:
            return lambda request, **_: getattr(service, path.rpartition("/")[2])(request, context)

        channel: Any = SimpleNamespace(unary_unary=method, unary_stream=method)
        return AsyncClient(channel)

    def _build(self, unit: str, versions: Versions) -> PinnedModel:
        if unit not in self._models:
            raise AffectError(f"--checkpoints has no {unit}")
        backend: Any = _Backend(self._models[unit])
        model: Any = units.build(self._repository, [backend], ServiceSettings(), unit, versions)
        if isinstance(model, Generator):
            model.complete = backend.complete  # type: ignore[method-assign]
        model.load = model.warm = model.run = backend.idle
        return model  # type: ignore[no-any-return]


class _Backend:
    """Stands where Triton does for a stateless model, and where the engine does for a generator."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.silent_since = None
        self._waiting: dict[Reply, str] = {}

    async def idle(self) -> None:
        pass

    async def infer(self, _: Version, arrays: Mapping[str, Any]) -> Any:
        tokens = torch.from_numpy(arrays["tokens"])
        output = self._model(tokens[:, : (tokens >= 0).sum(1).max()] if tokens.ndim == 2 else tokens).numpy()
        return {"output": output}

    async def complete(self, reply: Reply) -> str:
        self._waiting[reply] = ""
        await asyncio.sleep(0)  # for the others to join
        while not reply.finish:
            pending = (
                each for each in self._waiting if not each.finish and each.request.scoring == reply.request.scoring
            )
            self._write(list(itertools.islice(pending, LIMITS.max_running)))
        return self._waiting.pop(reply)

    def _write(self, replies: list[Reply]) -> None:
        """Padded on the left. Finished replies leave the batch. Replies that bring tokens are scored instead."""
        each = [torch.tensor(reply.next_rows(0)[0]) for reply in replies]
        rows = torch.nn.utils.rnn.pad_sequence(each, batch_first=True, padding_side="left")
        mask = torch.arange(rows.shape[1], 0, -1) <= torch.tensor([len(own) for own in each])[:, None]
        gpt2, cache, nucleus = self._model.base, None, TopPLogitsWarper(replies[0].request.sampling.top_p)
        while replies:
            inputs = gpt2.transformer.wte(rows[..., Column.TOKEN]) + self._model.polarity(rows[..., Column.EMOTION])
            kept = 1 + (0 if cache else max(len(reply.tokens) for reply in replies))
            place = {"position_ids": rows[..., Column.POSITION], "attention_mask": mask, "cache": cache}
            output = gpt2(inputs_embeds=inputs, logits_to_keep=kept, **place)
            heat = torch.tensor([reply.request.sampling.temperature or GREEDY_BELOW for reply in replies])
            tokens = nucleus(rows, output.logits[:, -1] / heat[:, None]).softmax(1).multinomial(1).tolist()
            for reply, logits, sampled in zip(replies, output.logits, tokens, strict=True):
                said = [] if cache else reply.tokens
                score = logits[-1 - len(said) : -1].log_softmax(1)[range(len(said)), said].sum().item()
                self._waiting[reply] += reply.advance(sampled, [], score)
            live = [at for at, reply in enumerate(replies) if not reply.finish]
            replies, cache = [replies[at] for at in live], output.cache
            cache.batch_select_indices(torch.tensor(live, dtype=torch.long))
            rows = torch.tensor([reply.next_rows(0)[0] for reply in replies])
            mask = torch.nn.functional.pad(mask[live], (0, 1), value=True)
