"""Writes a GPT-2 for llama.cpp, with its matrices in Q8_0 and no tokenizer."""

from pathlib import Path
from typing import Any

import gguf
from transformers import GPT2LMHeadModel

Q8_0 = gguf.GGMLQuantizationType.Q8_0


def write_gguf(name: str, revision: str | None, path: Path) -> None:
    model: Any = GPT2LMHeadModel.from_pretrained(name, revision=revision or "main")
    config, draft = model.config, path.with_suffix(".tmp")
    writer = gguf.GGUFWriter(draft, "gpt2")
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config.n_layer)
    for own, tensor in model.state_dict().items():
        theirs = names.get_name(own, try_suffixes=(".weight", ".bias"))
        values = (tensor.T if tensor.ndim == 2 and ".h." in own else tensor).contiguous().numpy()
        if values.ndim == 2 and "wpe" not in own:
            writer.add_tensor(theirs, gguf.quantize(values, Q8_0), raw_dtype=Q8_0)
        else:
            writer.add_tensor(theirs, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    draft.rename(path)
