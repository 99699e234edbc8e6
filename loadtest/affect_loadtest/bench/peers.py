"""The systems that the benchmark compares with. They run the plain base model, and are called in process."""

import abc
import itertools
import json
import math
import os
import time
from collections import deque
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from affect_loadtest.bench.jobs import Job, Play
from affect_server.backend.session import cpu_has
from affect_server.errors import AffectError
from affect_server.reply import Sampling

PeerName = Literal["openvino", "llama.cpp", "ctranslate2", "transformers", "transformers-gpu"]
CORES = len(os.sched_getaffinity(0))


class Base(NamedTuple):
    name: str
    revision: str | None
    shape: tuple[int, int]  # blocks and width
    folder: Path  # for the peers' converted copies

    def converted(self, peer: str) -> Path:
        return self.folder / f"{peer}-{Path(self.name).name}"


class Peer(abc.ABC):
    SETTINGS: ClassVar[dict[str, dict[str, Any]]]  # its time is that of the fastest, for each kind of work

    @abc.abstractmethod
    def __init__(self, base: Base, settings: dict[str, Any]) -> None: ...

    @abc.abstractmethod
    def play(self, play: Play) -> list[float]:
        """As `System.play`."""


class Static(Peer):
    """Takes a batch of jobs of one size, all at once."""

    @abc.abstractmethod
    def write(self, prompts: list[list[int]], count: int, temperature: float) -> list[list[int]]: ...

    def play(self, play: Play) -> list[float]:
        started = time.perf_counter()
        replies = self.write([job.tokens for job in play.jobs], play.jobs[0].output_tokens, play.temperature)
        waited = time.perf_counter() - started
        for job, reply in zip(play.jobs, replies, strict=True):
            job.check(len(reply))
        return [waited] * len(replies)


class Continuous(Peer):
    """Takes new jobs between steps."""

    @abc.abstractmethod
    def add(self, key: int, job: Job, temperature: float) -> None: ...

    @abc.abstractmethod
    def step(self) -> dict[int, list[int]]:
        """The replies that it has finished, by key."""

    def play(self, play: Play) -> list[float]:
        started, waits = time.perf_counter(), [math.inf] * len(play.jobs)
        coming, live = deque(enumerate(play.jobs)), dict[int, Job]()
        while coming or live:
            if not live:
                time.sleep(max(started + coming[0][1].at_s - time.perf_counter(), 0))
            while coming and started + coming[0][1].at_s <= time.perf_counter():
                key, live[key] = coming.popleft()
                self.add(key, live[key], play.temperature)
            finished, now = self.step(), time.perf_counter() - started
            for key, reply in finished.items():
                live[key].check(len(reply))
                waits[key] = now - live.pop(key).at_s
            if any(now - job.at_s > play.give_up_s for job in live.values()):
                coming.clear()
        return waits


class OpenVino(Continuous):
    """OpenVINO GenAI, with int8 weights."""

    SETTINGS: ClassVar = {
        "default": {},
        "int8 activations": {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 128},
    }

    def __init__(self, base: Base, settings: dict[str, Any]) -> None:
        import openvino
        import openvino_genai

        if not ((folder := base.converted("openvino")) / "openvino_model.xml").exists():
            raise AffectError(f"{folder} holds no OpenVINO model; `make bench` converts one")
        config = json.loads((folder / "config.json").read_text())
        if (shape := (config["n_layer"], config["n_embd"])) != base.shape:
            raise AffectError(f"the served model has (blocks, width) {base.shape}, but {folder} has {shape}")
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.cache_size = 2  # GB
        scheduler.max_num_batched_tokens = 2048
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", settings)
        self._tensor, self._config = openvino.Tensor, openvino_genai.GenerationConfig
        self._running = openvino_genai.GenerationStatus.RUNNING
        self._ids, self._handles = itertools.count(), dict[int, Any]()

    def add(self, key: int, job: Job, temperature: float) -> None:
        config = self._config()
        config.max_new_tokens, config.ignore_eos = job.output_tokens, True
        if temperature:
            config.do_sample, config.temperature, config.top_p = True, temperature, Sampling.top_p
        prompt = self._tensor(np.array([job.tokens], np.int64))
        self._handles[key] = self._pipeline.add_request(next(self._ids), prompt, config)

    def step(self) -> dict[int, list[int]]:
        self._pipeline.step()
        done = [key for key, handle in self._handles.items() if handle.get_status() != self._running]
        return {key: self._handles.pop(key).read_all()[0].generated_ids for key in done}


class _Slot(NamedTuple):
    key: int
    job: Job
    sampler: Any
    reply: list[int]


class LlamaCpp(Continuous):
    """llama.cpp with Q8_0 weights, driven as its server drives it: one batch for all slots, and its own samplers."""

    SETTINGS: ClassVar = {"flash attention": {"flash_attn_type": 1}, "plain attention": {"flash_attn_type": 0}}
    SLOTS, SLOT_TOKENS = 32, 512

    def __init__(self, base: Base, settings: dict[str, Any]) -> None:
        import llama_cpp
        from llama_cpp._logger import set_verbose

        from affect_loadtest.bench.gguf_file import write_gguf

        if not (path := base.converted("llama").with_suffix(".gguf")).exists():
            write_gguf(base.name, base.revision, path)
        set_verbose(False)
        self._llama: Any = (llama := llama_cpp)
        llama.llama_backend_init()
        options, size = llama.llama_context_default_params(), self.SLOTS * self.SLOT_TOKENS
        sizes = {"n_ctx": size, "n_batch": size, "n_seq_max": self.SLOTS, "n_threads": CORES, "n_threads_batch": CORES}
        for name, value in (sizes | settings).items():
            setattr(options, name, value)
        model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        self._context = llama.llama_init_from_model(model, options)
        self._batch = llama.llama_batch_init(size, 0, 1)
        self._waiting, self._slots = deque[_Slot](), dict[int, _Slot]()

    def add(self, key: int, job: Job, temperature: float) -> None:
        llama = self._llama
        sampler = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
        if temperature:
            llama.llama_sampler_chain_add(sampler, llama.llama_sampler_init_temp(temperature))
            llama.llama_sampler_chain_add(sampler, llama.llama_sampler_init_top_p(Sampling.top_p, 1))
        last = llama.llama_sampler_init_dist(key) if temperature else llama.llama_sampler_init_greedy()
        llama.llama_sampler_chain_add(sampler, last)
        self._waiting.append(_Slot(key, job, sampler, []))

    def step(self) -> dict[int, list[int]]:
        llama, batch, at, lasts, done = self._llama, self._batch, -1, {}, {}
        for index in range(self.SLOTS):
            if index not in self._slots and self._waiting:
                self._slots[index] = self._waiting.popleft()
        for index, slot in sorted(self._slots.items()):
            new = slot.reply[-1:] or slot.job.tokens
            for position, token in enumerate(new, len(slot.job.tokens) + len(slot.reply) - len(new)):
                at += 1
                batch.token[at], batch.pos[at], batch.logits[at] = token, position, False
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, index
            batch.logits[at], lasts[index] = True, at
        batch.n_tokens = at + 1
        if status := llama.llama_decode(self._context, batch):
            raise AffectError(f"llama.cpp could not decode a batch: status {status}")
        for index, last in lasts.items():
            slot = self._slots[index]
            slot.reply.append(llama.llama_sampler_sample(slot.sampler, self._context, last))
            if len(slot.reply) == slot.job.output_tokens:
                done[slot.key] = self._slots.pop(index).reply
                llama.llama_sampler_free(slot.sampler)
                llama.llama_memory_seq_rm(llama.llama_get_memory(self._context), index, -1, -1)
        return done


class CTranslate2(Static):
    SETTINGS: ClassVar = {"int8": {"compute_type": "int8"}}

    def __init__(self, base: Base, settings: dict[str, Any]) -> None:
        import ctranslate2

        if not (folder := base.converted("ctranslate2")).exists():
            converter = ctranslate2.converters.TransformersConverter(base.name, revision=base.revision)
            Path(converter.convert(f"{folder}.tmp", quantization="int8", force=True)).rename(folder)
        self._generator = ctranslate2.Generator(str(folder), intra_threads=CORES, **settings)
        self._vocabulary = json.loads((folder / "vocabulary.json").read_text())

    def write(self, prompts: list[list[int]], count: int, temperature: float) -> list[list[int]]:
        sampling = {"sampling_topk": 0, "sampling_topp": Sampling.top_p, "sampling_temperature": temperature}
        results = self._generator.generate_batch(
            [[self._vocabulary[token] for token in prompt] for prompt in prompts],
            min_length=count,
            max_length=count,
            include_prompt_in_result=False,
            **(sampling if temperature else {}),
        )
        return [result.sequences_ids[0] for result in results]


class Transformers(Static):
    # Without the instructions for it, a batch in bf16 takes minutes.
    SETTINGS: ClassVar = {"fp32": {"dtype": "float32"}} | ({"bf16": {"dtype": "bfloat16"}} if cpu_has("bf16") else {})

    def __init__(self, base: Base, settings: dict[str, Any]) -> None:
        from transformers import AutoModelForCausalLM

        self._model: Any = AutoModelForCausalLM.from_pretrained(base.name, revision=base.revision, **settings)

    def write(self, prompts: list[list[int]], count: int, temperature: float) -> list[list[int]]:
        import torch

        sampling = {"do_sample": True, "temperature": temperature, "top_p": Sampling.top_p, "top_k": 0}
        tokens = torch.tensor(prompts, device=self._model.device)
        written = self._model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            min_new_tokens=count,
            max_new_tokens=count,
            pad_token_id=0,
            **(sampling if temperature else {}),
        )
        replies: list[list[int]] = written[:, tokens.shape[1] :].tolist()
        return replies


class TransformersOnGpu(Transformers):
    """In fp16. With a static cache, transformers compiles its step and replays it as a CUDA graph."""

    SETTINGS: ClassVar = {"static cache": {"cache_implementation": "static"}, "dynamic cache": {}}

    def __init__(self, base: Base, settings: dict[str, Any]) -> None:
        super().__init__(base, {"dtype": "float16"})
        self._model.to("cuda").generation_config.update(**settings)
        self._compiled: set[int] = set()

    def play(self, play: Play) -> list[float]:
        if len(play.jobs) not in self._compiled:  # or the first round would put it out of the race
            self._compiled.add(len(play.jobs))
            super().play(play)
        return super().play(play)


PEERS: dict[PeerName, type[Peer]] = {
    "openvino": OpenVino,
    "llama.cpp": LlamaCpp,
    "ctranslate2": CTranslate2,
    "transformers": Transformers,
    "transformers-gpu": TransformersOnGpu,
}
