"""Load test of Generate and StreamGenerate.

locust -f loadtest/locustfile.py -H 127.0.0.1:50051 --headless -u 8 -t 30s
"""

import contextlib
import random
import time
import typing
from collections.abc import Iterator

import grpc
import grpc.experimental.gevent
from locust import User, between, task

from affect_loadtest.prompts import PHRASES, sentence
from affect_server.client import DEFAULT_SERVER, Client, Emotion, Options

grpc.experimental.gevent.init_gevent()  # without it, a call would block every other user


class Chatter(User):
    """Asks for replies to one to three turns, most with an emotion and some with content."""

    host = DEFAULT_SERVER
    wait_time = between(0.5, 2)

    def on_start(self) -> None:
        self.affect = Client(self.host, retry=False)
        self.rng = random.Random()

    def on_stop(self) -> None:
        self.affect.close()

    @task
    def generate(self) -> None:
        context, options = self._request()
        with self._timing("Generate"):
            self.affect.generate(context, **options)

    @task
    def stream(self) -> None:
        context, options = self._request()
        with self._timing("StreamGenerate") as started:
            for at, _ in enumerate(self.affect.stream(context, **options)):
                if at == 0:
                    self._report("StreamGenerate first token", started)

    def _request(self) -> tuple[list[str], Options]:
        context = [sentence(self.rng) for _ in range(self.rng.randint(1, 3))]
        content = self.rng.choice(PHRASES) if self.rng.random() < 0.3 else None
        return context, Options(emotion=self.rng.choice([None, *typing.get_args(Emotion)]), content=content)

    @contextlib.contextmanager
    def _timing(self, name: str) -> Iterator[float]:
        """Report the block's time. A refusal or a broken stream counts as a failure."""
        started = time.perf_counter()
        try:
            yield started
        except grpc.RpcError as error:
            self._report(name, started, RuntimeError(f"{error.code().name}: {error.details()}"))
        else:
            self._report(name, started)

    def _report(self, name: str, started: float, error: Exception | None = None) -> None:
        elapsed_ms = 1000 * (time.perf_counter() - started)
        self.environment.events.request.fire(
            request_type="grpc", name=name, response_time=elapsed_ms, response_length=0, exception=error
        )
