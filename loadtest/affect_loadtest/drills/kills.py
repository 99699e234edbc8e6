"""Kills Triton and its stubs under load."""

import asyncio
import itertools
import time

import psutil

from affect_loadtest.drills.rig import STREAMS, Finding, Rig, at_most, failures, more_replies, until
from affect_loadtest.local import LocalService

KILLS = 10
VICTIMS = ("lm_b", "triton", "ecc_layer", "screener", "lm_a")


def process_of(service: LocalService, name: str) -> psutil.Process:
    """The embedded Triton, or a model's newest stub."""
    triton, *stubs = service.triton_processes()
    living = [stub for stub in stubs if stub.status() != psutil.STATUS_ZOMBIE and f"{name}_0_0" in stub.cmdline()]
    return triton if name == "triton" else max(living, key=psutil.Process.create_time)


async def run(rig: Rig) -> list[Finding]:
    calls, noticed_s, back_s = rig.calls(2 * STREAMS), [], []
    expected = await rig.texts(calls)
    async with rig.health() as health, rig.load(calls) as done:
        for victim in itertools.islice(itertools.cycle(VICTIMS), rig.scaled(KILLS)):
            await more_replies(done)
            await asyncio.sleep(rig.rng.random() / 2)
            health.clear()
            killed_at = time.monotonic()
            process_of(rig.service, victim).kill()
            await until(lambda: bool(health) and health[-1][1], f"health to notice that {victim} died and came back")
            noticed_s.append(health[0][0] - killed_at)
            back_s.append(health[-1][0] - killed_at)
        await more_replies(done)
    return [
        Finding("kills", len(noticed_s)),
        Finding("streams", len(done)),
        at_most("failed streams", failures(done), 0),
        at_most(
            "streams with text repeated or changed", sum(each.response.text != expected[at] for at, each in done), 0
        ),
        at_most("longest until NOT_SERVING, s", round(max(noticed_s), 1), 3),
        Finding("longest until SERVING again, s", round(max(back_s), 1)),
    ]
