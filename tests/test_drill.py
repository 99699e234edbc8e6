"""`affectserve drill` at a small scale, on the tiny models."""

import json

import pytest

from affect_server.cli import main


def findings(capsys, exported, name, scale):
    status = main(
        ["drill", f"--repository={exported}", f"--drills={name}", f"--scale={scale}", "--json", "--log=/dev/stderr"]
    )
    return status, [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(("name", "scale"), [("swaps", 0.2), ("kills", 0.2), ("cancels", 0.1), ("fuzz", 0.3)])
def test_the_service_comes_through(exported, capsys, name, scale):
    status, found = findings(capsys, exported, name, scale)
    assert [each for each in found if not each["passed"]] == []
    assert (status, len(found) > 3) == (0, True)


def test_under_waves_every_call_gets_a_known_status(exported, capsys):
    """Its times are not held to their limits: tiny models are so fast that the caller is the bottleneck."""
    values = {each["name"]: each["value"] for each in findings(capsys, exported, "overload", 0.02)[1]}
    assert values["calls that ended OK"] > values["calls that ended otherwise"] == 0
