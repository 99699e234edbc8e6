"""The benchmark's own measuring, on systems with known costs, and then the command on the tiny models."""

import json
import math
import random
import time

import numpy as np
import pytest

import tiny
from affect_loadtest.bench import generation
from affect_loadtest.bench.eager import EagerFlow
from affect_loadtest.bench.jobs import OURS, Job, Play, Service
from affect_loadtest.bench.peers import Continuous
from affect_loadtest.bench.results import Results
from affect_loadtest.rates import LEAST_RATE
from affect_server.client import AsyncClient
from affect_server.errors import AffectError
from tiny_rdr import WORDS

SOUP = "The soup was awful."


class Ticking(Continuous):
    """A token for each reply every 10 ms."""

    def __init__(self, spare=0):
        self.replies, self.spare = {}, spare

    def add(self, key, job, temperature):
        self.replies[key] = [], job.output_tokens + self.spare

    def step(self):
        time.sleep(0.01)
        for reply, _ in self.replies.values():
            reply.append(0)
        return {
            key: self.replies.pop(key)[0] for key, (reply, count) in list(self.replies.items()) if len(reply) == count
        }


class Paper:
    """Takes no time, and says that it took so long."""

    def __init__(self, wait_s):
        self.wait_s, self.plays = wait_s, []

    async def play(self, play):
        self.plays.append(play)
        return [self.wait_s(play)] * len(play.jobs)


def job(output_tokens, at_s=0.0):
    return Job("a", [0], "joy", output_tokens, at_s)


def test_a_peers_waits_count_from_each_arrival():
    first, second = Ticking().play(Play([job(20), job(5, at_s=1)]))
    assert 0.2 <= first < 0.9
    assert 0.05 <= second < first


def test_a_peer_that_falls_behind_is_sent_no_more():
    assert Ticking().play(Play([job(20), job(1, at_s=60)], give_up_s=0.05))[1] == math.inf


def test_a_reply_of_the_wrong_length_is_no_result():
    with pytest.raises(AffectError, match="3 tokens instead of 2"):
        Ticking(spare=1).play(Play([job(2)]))


async def test_the_service_is_timed_alike(service, encoder):
    jobs = [Job.draw(random.Random(0), encoder, 9, 4, at_s) for at_s in (0, 2)]
    async with AsyncClient(service.address) as client:
        assert all(0 < wait < 2 for wait in await Service(client).play(Play(jobs)))
        assert await Service(client).play(Play(jobs, give_up_s=1e-5)) == [math.inf] * 2


def test_arrivals_have_their_rate_sizes_and_randomness(encoder):
    jobs = generation.arrivals(encoder, 0, rate=20, duration_s=20)
    gaps = np.diff([each.at_s for each in jobs])
    assert (len(jobs), gaps.mean(), gaps.std()) == (400, pytest.approx(0.05, rel=0.02), pytest.approx(0.05, rel=0.2))
    assert 8 <= min(len(each.tokens) for each in jobs) < 12 < 195 < max(len(each.tokens) for each in jobs) <= 200


@pytest.mark.parametrize("capacity", [0.1, 0.7, 3.9, 11])
async def test_the_search_finds_the_highest_rate(encoder, capacity):
    system = Paper(lambda play: 1.0 if len(play.jobs) / 8 <= capacity else math.inf)
    found = generation.highest_rate((await generation.search_rates({OURS: system}, encoder, 0, 8))[OURS])
    assert found == 0 if capacity < LEAST_RATE else 0.8 * capacity < found <= capacity


async def test_all_get_the_same_new_prompts_and_a_far_slower_peer_runs_once(encoder):
    systems = {name: Paper(lambda _, s=s: s) for name, s in {OURS: 9, "a, x": 2, "a, y": 3, "b, x": 5}.items()}
    times = await generation.time_batches(systems, encoder, random.Random(0), generation.Size(30, 4, 2), 0, rounds=3)
    assert [len(each.plays) for each in systems.values()] == [4, 4, 4, 1]
    assert systems[OURS].plays == systems["a, y"].plays
    assert len({each.text for play in systems[OURS].plays for each in play.jobs}) > 4
    assert "| work | 9000 | 2000 | 5000 | 0.22 |" in Results("", {"work": times}).markdown()


def test_the_eager_peer_gives_the_services_answers(served, components, client):
    eager = EagerFlow(served, components)
    [theirs], [ours] = eager.runner.run(eager.client.classify(SOUP)).results, client.classify(SOUP).results
    assert (theirs.polarity, theirs.negative) == (ours.polarity, pytest.approx(ours.negative, abs=0.02))
    rewrite = eager.runner.run(eager.client.rewrite(SOUP, "positive", seed=0))
    assert rewrite.text in [f"The soup was {word}." for word in WORDS["positive"]]


def test_bench_reports_each_part(settled, components, tmp_path, capsys):
    parts = "--parts", "top-p", "greedy", "retrieval", "scaling", "--peers", "transformers"
    sizes = "--concurrency", 1, 2, "--rounds", 1, "--retrievals", 1, "--prompt-tokens", 8, "--output-tokens", 4
    tiny.run("bench", *parts, *sizes, "--repository", settled, "--checkpoints", components, "--out", tmp_path)
    figures = json.loads((tmp_path / "bench.json").read_text())
    assert [len(figures[part]) for part in ("batches", "retrieval", "scaling")] == [4, 8, 2]
    assert all(ms > 0 for times in figures["batches"].values() for ms in times.values())
    assert "| affectserve | transformers | Speed-up |" in capsys.readouterr().out
    assert (tmp_path / "batches.png").exists()


def test_every_prompt_has_the_length_asked_for(encoder):
    rng, lengths = random.Random(0), list(range(4, 40)) * 10
    assert [len(Job.draw(rng, encoder, length, 1).tokens) for length in lengths] == lengths
