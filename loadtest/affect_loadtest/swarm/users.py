"""A user for each RPC. Their weights make the mix."""

import functools
import itertools
import random
import time
import typing
from collections.abc import Sequence
from pathlib import Path

import gevent
import gevent.pool
import grpc
from locust import User, task

from affect_loadtest.prompts import PHRASES, read_contexts, sentence
from affect_loadtest.scenario import FIRST_TENTH, FIRST_TOKEN, INTER_TOKEN, LAST_TENTH, PAUSE, Scenario
from affect_loadtest.swarm.options import access, scenario_of
from affect_server.client import DEFAULT_SERVER, Client, Emotion, Options, Polarity

contexts_in = functools.cache(read_contexts)
POLARITIES: tuple[Polarity, ...] = ("positive", "negative")


class Caller(User):
    abstract = True
    host = DEFAULT_SERVER
    rpc: typing.ClassVar[str]

    def call(self, context: Sequence[str], started: float) -> None:
        raise NotImplementedError

    def on_start(self) -> None:
        self.scenario: Scenario = scenario_of(self.environment)
        self.affect = Client(self.host, self.scenario.deadline_s, access=access(), retry=False)
        self.rng = random.Random()
        self._calls = gevent.pool.Group()
        self._due = self._born = time.perf_counter()

    def on_stop(self) -> None:
        self._calls.join()  # or a stall at the end of the run would go uncounted
        self.affect.close()

    @task
    def next_call(self) -> None:
        if rate := self.scenario.user_rate:
            # Timed from when it was due, so that a stall of the service, or of this process, shows in full.
            self._due += self.rng.expovariate(rate)
            gevent.sleep(max(self._due - time.perf_counter(), 0))
            self._calls.spawn(self._timed, self._due)
        else:
            self._calls.spawn(self._timed, time.perf_counter()).join()
            gevent.sleep(self.scenario.think_s * self.rng.uniform(0.5, 1.5))

    def measure(self, row: str, seconds: float) -> None:
        """A row of its own, which does not count as a call."""
        self.environment.stats.get(row, "part").log(1000 * seconds, 0)

    def _timed(self, started: float) -> None:
        own = contexts_in(Path(self.scenario.prompts)) if self.scenario.prompts else None
        context = self.rng.choice(own) if own else [sentence(self.rng) for _ in range(self.rng.randint(1, 3))]
        failure: Exception | None = None
        try:
            self.call(context, started)
        except grpc.RpcError as error:
            overloaded = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED  # its details differ each time
            failure = RuntimeError(error.code().name if overloaded else f"{error.code().name}: {error.details()}")
        except Exception as error:  # in a greenlet of its own, it would go uncounted
            failure = error
        seconds = time.perf_counter() - started
        self.environment.events.request.fire(
            request_type="grpc", name=self.rpc, response_time=1000 * seconds, response_length=0, exception=failure
        )
        if self.scenario.shape == "soak" and self.environment.parsed_options.planned_s:
            progress = (started - self._born) / self.environment.parsed_options.planned_s
            if not 0.1 < progress < 0.9:
                self.measure(FIRST_TENTH if progress < 0.5 else LAST_TENTH, seconds)

    def _options(self) -> Options:
        content = self.rng.choice(PHRASES) if self.rng.random() < 0.3 else None
        return Options(emotion=self.rng.choice([None, *typing.get_args(Emotion)]), content=content)


class GenerateUser(Caller):
    rpc, weight = "Generate", 2

    def call(self, context: Sequence[str], started: float) -> None:
        self.affect.generate(context, **self._options())


class StreamGenerateUser(Caller):
    rpc, weight = "StreamGenerate", 3

    def call(self, context: Sequence[str], started: float) -> None:
        arrivals, sizes = [], []
        for message in self.affect.stream(context, **self._options()):
            arrivals.append(time.perf_counter())
            sizes.append(len(message.text))
            if len(arrivals) == 1:
                self.measure(FIRST_TOKEN, arrivals[0] - started)
        if later := sum(sizes[1:]):
            # A message has several tokens, and only the total is known. The first one's share goes by its length.
            self.measure(INTER_TOKEN, (arrivals[-1] - arrivals[0]) / (message.output_token_count * later / sum(sizes)))
            self.measure(PAUSE, max(after - before for before, after in itertools.pairwise(arrivals)))


class RetrieveUser(Caller):
    rpc, weight = "Retrieve", 2

    def call(self, context: Sequence[str], started: float) -> None:
        self.affect.retrieve(context, polarity=self.rng.choice([None, *POLARITIES]))


class RewriteUser(Caller):
    rpc, weight = "Rewrite", 1

    def call(self, context: Sequence[str], started: float) -> None:
        self.affect.rewrite(context[-1], self.rng.choice(POLARITIES))


class ClassifyUser(Caller):
    rpc, weight = "Classify", 2

    def call(self, context: Sequence[str], started: float) -> None:
        self.affect.classify(context[-1])
