"""The checkpoint folder of any one model but ECCRG.

component.json        `ComponentConfig`; written last, so a folder that has it is whole
weights.safetensors   what training changed: adapters and heads in fp16, or everything in fp32 after full tuning
"""

import dataclasses
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.helpers import disable_input_dtype_casting
from safetensors.torch import save_file
from torch import nn

from affect_server.errors import AffectError
from affect_server.flags import flag
from affect_server.prompt import PromptEncoder
from affect_server.records import Record
from affect_training import checkpoint
from affect_training.loop import DEVICE, Losses, RunSettings, fit
from affect_training.rdr.encoders import ENCODERS, load_bert
from affect_training.rdr.generator import Generator
from affect_training.rdr.light_classifiers import LIGHT_CLASSIFIERS
from affect_training.rdr.matchers import MATCHERS

WEIGHTS = "weights.safetensors"
OVER_EMBEDDINGS: dict[str, Any] = {"matcher": MATCHERS, "discriminator": LIGHT_CLASSIFIERS}


@dataclass(frozen=True)
class ComponentConfig(Record):
    FILE = "component.json"
    KIND = "component checkpoint"
    FORMAT_VERSION = 1

    model: str  # its name in Triton
    base_model: str
    revision: str | None
    lora_rank: int = 0  # 0 after full tuning, and for a matcher
    architecture: str = ""  # of a matcher, or of a discriminator that is no BERT
    training: dict[str, Any] = dataclasses.field(default_factory=dict)  # the settings, for the record
    fillers: list[str] = dataclasses.field(default_factory=list)  # of a generator
    language: str = ""  # of a screener


@dataclass(frozen=True, kw_only=True)
class ComponentSettings(RunSettings):
    """Each model's settings give these their defaults."""

    base_model: str
    revision: str = flag("the base model's revision; the checkpoint records the commit", "main")
    steps: int
    learning_rate: float

    def config(self, model: str, lora_rank: int = 0, architecture: str = "") -> ComponentConfig:
        name, revision = checkpoint.pin(self.base_model, self.revision)
        return ComponentConfig(model, name, revision, lora_rank, architecture, checkpoint.record_of(self))


def build(config: ComponentConfig, seed: int = 0) -> Any:
    """The untrained model. The parameters that require gradients are those that its checkpoint holds."""
    torch.manual_seed(seed)
    model: Any
    match config.model:
        case name if config.architecture in OVER_EMBEDDINGS.get(name, ()):
            embeddings = load_bert(config.base_model, config.revision).embeddings.word_embeddings.weight
            model = OVER_EMBEDDINGS[name][config.architecture](embeddings.detach())
        case name if name in ENCODERS and not config.architecture:
            model = ENCODERS[name](load_bert(config.base_model, config.revision))
            lora = LoraConfig(r=config.lora_rank, lora_alpha=2 * config.lora_rank, target_modules="all-linear")
            model.base = get_peft_model(model.base, lora) if config.lora_rank else model.base
        case "neutral_generator" | "affective_generator":
            model = Generator(checkpoint.load_base(config.base_model, config.revision))
            model.base = checkpoint.with_adapter(model.base, config.lora_rank) if config.lora_rank else model.base
        case _:
            raise AffectError(f"this release knows no model {config.model} {config.architecture}")
    return model


def train(
    model: nn.Module,
    losses: Losses,
    config: ComponentConfig,
    settings: ComponentSettings,
    finish: Callable[[], None] = lambda: None,
) -> None:
    """Fit the model, `finish` it, and write its checkpoint."""
    model.to(DEVICE)
    trained = _trained(model)
    groups = [{"params": list(trained.values()), "lr": settings.learning_rate}]
    with disable_input_dtype_casting(model):  # adapters would turn each input into fp32, and autocast turn it back
        fit(model, groups, losses, settings.steps, settings)
    finish()
    kind = torch.float16 if config.lora_rank or config.architecture else torch.float32
    save_file({name: value.detach().to(kind).contiguous() for name, value in trained.items()}, settings.out / WEIGHTS)
    config.save(settings.out)


def load(folder: Path, expected: str | None = None) -> tuple[Any, ComponentConfig]:
    """The trained model, frozen, with any adapter merged in."""
    config = ComponentConfig.load(folder)
    if expected and config.model != expected:
        raise AffectError(f"{folder} holds a {config.model}; a {expected} is needed")
    weights, model = checkpoint.read_weights(folder / WEIGHTS), build(config)
    if {name: value.shape for name, value in weights.items()} != {n: v.shape for n, v in _trained(model).items()}:
        raise AffectError(f"{folder / WEIGHTS} does not fit {config.FILE}")
    model.load_state_dict(weights, strict=False)
    if config.lora_rank:
        model.base = model.base.merge_and_unload()
    return model.requires_grad_(False).eval(), config


def fingerprint(folder: Path) -> str:
    return hashlib.sha256((folder / WEIGHTS).read_bytes()).hexdigest()[:16]


def prompt_encoder(config: ComponentConfig) -> PromptEncoder:
    return PromptEncoder(checkpoint.load_tokenizer(config.base_model, config.revision), {})


def _trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: value for name, value in model.named_parameters() if value.requires_grad}
