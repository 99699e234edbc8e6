"""Exports a generator as one cached decoder graph."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

from affect_export import graphs
from affect_export.calibration import watching
from affect_export.layers import LayerBuilder
from affect_export.manifests import decoder_manifest, end_tokens
from affect_export.parity import Target, check_parity
from affect_export.probes import calibration_dialogues, gate_dialogues
from affect_server.prompt import PromptEncoder
from affect_server.rdr.delete import MAX_SENTENCE_TOKENS, TARGETS, Sentence, rewrite_prompt
from affect_server.rdr.polarity import Polarity
from affect_server.rdr.words import sentence_spans
from affect_training.corpora import Dialogue
from affect_training.examples import Example
from affect_training.rdr import component

MAX_EXAMPLES = 96


def stage_generator(source: Path, folder: Path, target: Target, parity_data: Path | None) -> dict[str, float]:
    model, config = component.load(source)
    encoder, gpt2 = component.prompt_encoder(config), model.base.transformer
    targets = TARGETS[config.model]
    with watching(model, [block.attn.c_attn for block in gpt2.h]) as spreads:
        for example in _examples(calibration_dialogues(parity_data), encoder, targets):
            model([example])  # alone, so that no padding is measured
    graph = LayerBuilder(folder / "model.onnx", target.precision, spreads)
    graphs.generator(graph, model)
    graph.save()
    encoder.tokenizer.save(str(folder / "tokenizer.json"))
    manifest = decoder_manifest(config.model, config, component.fingerprint(source), target.precision, gpt2)
    manifest = dataclasses.replace(manifest, end_tokens=end_tokens(encoder), fillers=config.fillers)
    manifest.save(folder)
    examples = _examples(gate_dialogues(parity_data), encoder, targets)
    parity = check_parity(model, [folder], target, examples, encoder.separator)
    dataclasses.replace(manifest, parity=parity).save(folder)
    return parity


def _examples(dialogues: Sequence[Dialogue], encoder: PromptEncoder, targets: list[Polarity]) -> list[Example]:
    """Sentences to be written again from a copy with up to two gaps, or none."""
    texts = [
        turn[start:end]
        for turns in dialogues
        for turn in turns
        for start, end in sentence_spans(turn, lambda text: len(encoder.encode(text)) <= MAX_SENTENCE_TOKENS)
    ]
    examples = []
    for at, (text, target) in enumerate(zip(texts[:MAX_EXAMPLES], itertools.cycle(targets))):
        sentence = Sentence(text, encoder)
        remainder = sentence.without(range(2, len(sentence.words), 4)[: at % 3])
        examples.append(Example(rewrite_prompt(encoder, remainder, target), encoder.encode(text)))
    return examples
