"""The training loop that every stage shares: seeded, resumable, with progress shown."""

import dataclasses
import hashlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm import tqdm

from affect_server.errors import AffectError
from affect_server.flags import flag

Losses = Callable[[int], dict[str, Tensor]]
SAVE_EVERY_S = 60
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    out: Path = flag("folder for the result; an interrupted run resumes from it")
    seed: int = flag("seed for weights and data order", 0)

    def __post_init__(self) -> None:
        self.out.mkdir(parents=True, exist_ok=True)  # now, so that a wrong path does not cost the preparation

    def recipe(self) -> str:
        """Equal for runs with the same settings and inputs."""
        return json.dumps(dataclasses.asdict(self) | {"out": None}, default=_digest)

    def refuse_to_overwrite(self) -> None:
        if any(self.out.glob("*.safetensors")):
            raise AffectError(f"{self.out} already holds weights; choose another --out")


def compute_dtype() -> torch.dtype:
    """bf16 where the hardware has it; emulated bf16 is slower than fp32."""
    if DEVICE.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if native else torch.float32


def autocast() -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=compute_dtype() == torch.bfloat16)


def lower_frozen_layers(model: nn.Module, kind: type[nn.Module]) -> None:
    """Store frozen layers of this kind in the compute type, which spares autocast from converting them at each step."""
    for module in model.modules():
        if isinstance(module, kind) and not module.weight.requires_grad:
            module.to(compute_dtype())


def fit(
    model: nn.Module,
    groups: list[dict[str, Any]],
    losses: Losses,
    steps: int,
    settings: RunSettings,
) -> None:
    """Minimise `losses(step)["total"]` over the optimiser's parameter `groups`; other entries are only logged.

    `losses` must depend on the step and the weights alone. A resumed run then ends where an unbroken one would.
    """
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.0, fused=True)
    peaks = [group["lr"] for group in optimizer.param_groups]
    trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
    recipe = settings.recipe()
    path, first = settings.out / "resume.pt", 0
    if path.exists():
        state = torch.load(path, map_location=DEVICE, weights_only=True)
        if state["recipe"] != recipe:
            raise AffectError(
                f"{settings.out} holds a run with other settings or inputs; choose another --out. "
                f"It had {state['recipe']}"
            )
        model.load_state_dict(state["weights"], strict=False)
        optimizer.load_state_dict(state["optimizer"])
        first = state["step"]
    else:
        settings.refuse_to_overwrite()

    model.train()
    saved_at = time.monotonic()
    smoothed: dict[str, float] = {}
    progress = tqdm(range(first, steps), desc=settings.out.name, initial=first, total=steps, mininterval=5)
    for step in progress:
        torch.manual_seed(settings.seed + step)
        warm_up, cool_down = (step + 1) / (0.05 * steps), (steps - step) / (0.6 * steps)
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            group["lr"] = peak * min(1.0, warm_up, cool_down)
        with autocast():
            values = losses(step)
        if not values["total"].isfinite():
            raise AffectError(f"the loss is not finite at step {step}; lower --learning-rate")
        values["total"].backward()
        for group in optimizer.param_groups:
            nn.utils.clip_grad_norm_(group["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()

        for name, value in values.items():
            smoothed[name] = 0.95 * smoothed.get(name, value.item()) + 0.05 * value.item()
        progress.set_postfix(smoothed, refresh=False)
        if step + 1 == steps or time.monotonic() - saved_at > SAVE_EVERY_S:
            state = {"recipe": recipe, "step": step + 1, "weights": trained, "optimizer": optimizer.state_dict()}
            torch.save(state, path.with_suffix(".tmp"))
            path.with_suffix(".tmp").replace(path)
            saved_at = time.monotonic()
    model.eval()


def kept(path: Path, compute: Callable[[], Tensor]) -> Tensor:
    """The tensor in this file, which is computed first if it is not there."""
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        save_file({"value": compute()}, path.with_suffix(".tmp"))
        path.with_suffix(".tmp").replace(path)
    [value] = load_file(path).values()
    return value


def _digest(path: Path) -> str:
    """An input file, or the weights in an input folder, by content: a run must not resume on other inputs."""
    digest = hashlib.sha256()
    for file in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]
