"""What the manifests of all cached decoders have in common."""

from typing import Any

from affect_export.layers import Precision
from affect_server.prompt import PromptEncoder
from affect_server.repository import Manifest
from affect_training.checkpoint import CheckpointConfig
from affect_training.rdr.component import ComponentConfig


def decoder_manifest(
    model: str, config: CheckpointConfig | ComponentConfig, backbone: str, precision: Precision, gpt2: Any
) -> Manifest:
    """That of a whole GPT-2 with no condition."""
    return Manifest(
        model=model,
        base_model=config.base_model,
        revision=config.revision,
        backbone=backbone,
        precision=precision,
        block_count=gpt2.config.n_layer,
        head_count=gpt2.config.n_head,
        head_size=gpt2.config.n_embd // gpt2.config.n_head,
        max_positions=gpt2.config.n_positions,
        condition="none",
    )


def end_tokens(encoder: PromptEncoder) -> list[int]:
    texts = encoder.tokenizer.decode_batch([[token] for token in range(encoder.tokenizer.get_vocab_size())])
    return [encoder.opening, *(token for token, text in enumerate(texts) if "\n" in text)]
