import json
import random

import pytest
import torch
from safetensors.torch import load_file

import tiny
from affect_server.cli import main
from affect_server.prompt import Prompt
from affect_server.repository import Manifest
from affect_training import checkpoint as checkpoints
from affect_training import emphasis, loop
from affect_training.adversaries import Adversaries
from affect_training.classifier import EmotionClassifier
from affect_training.eccrg import Batch, Eccrg
from affect_training.emotions import CLASSES, GOEMOTIONS
from affect_training.rdr.annotator import LocalDiscriminator
from affect_training.rdr.labels import read_goemotions_polarities
from affect_training.topics import Swaps, Topics
from tiny_rdr import REWRITES

CPU = torch.device("cpu")
ADVERSARIAL = "--semantic-adversarial-weight", 1, "--emotion-adversarial-weight", 1


def test_the_classifier_learns_its_labels(labeller):
    texts = [f"{word} {word} {word} it is 9" for word in tiny.KEYWORDS.values()]
    guesses = EmotionClassifier.load(labeller).probabilities(texts).argmax(1)
    assert [CLASSES[guess] for guess in guesses] == list(tiny.KEYWORDS)


def test_an_adapter_is_small_and_lowers_the_loss(inputs, encoder, tmp_path):
    (data := tmp_path / "one.jsonl").write_text(json.dumps({"utterances": tiny.TURNS[:8]}))
    flags = "--base-model", inputs / "gpt2", "--data", data, "--steps", 40, "--learning-rate", 1e-2
    tiny.run("train", "language-model", *flags, "--out", tmp_path)
    assert all("lora" in name for name in load_file(tmp_path / checkpoints.LANGUAGE_MODEL))
    tokens = torch.tensor([encoder.join(encoder.fit(tiny.TURNS[:8], 128))])
    base, tuned = checkpoints.load_base(str(inputs / "gpt2"), None), checkpoints.load_language_model(tmp_path)
    assert tuned(tokens, labels=tokens).loss < base(tokens, labels=tokens).loss - 0.05


@pytest.mark.parametrize("split", [1, 2])
def test_an_untrained_layer_without_content_leaves_gpt2_as_it_is(language_model, encoder, split):
    gpt2 = checkpoints.load_language_model(language_model)
    prompts = [
        encoder.prompt(encoder.fit(tiny.TURNS[:count], 99), (), emotion) for count, emotion in [(1, "joy"), (3, None)]
    ]
    replies = [encoder.encode("That must feel great."), encoder.encode("Oh")]
    expected = [
        gpt2(torch.tensor([p.context + r])).logits[0, -len(r) - 1 :] for p, r in zip(prompts, replies, strict=True)
    ]
    actual = Eccrg(gpt2, split, 16, 7)(Batch.of(prompts, replies, CPU))
    assert torch.allclose(actual, torch.cat(expected), atol=1e-4)


def test_each_adversarial_loss_trains_only_its_own_side(checkpoint, encoder):
    model, adversaries = checkpoints.load_eccrg(checkpoint), Adversaries(64, 7)
    model.ecc.requires_grad_(True)
    reply = encoder.encode("That must feel great.")
    batch = Batch.of([encoder.prompt([encoder.encode("hi")], (), "joy")], [reply], CPU)
    losses = adversaries(model, batch.reply, model(batch), torch.tensor([*reply, encoder.separator]))
    weights = [model.ecc.ffn_out.weight, adversaries.semantic.out.weight, adversaries.emotional.out.weight]

    def reaches(name):
        gradients = torch.autograd.grad(losses[name], weights, retain_graph=True, allow_unused=True)
        return [gradient is not None and bool(gradient.any()) for gradient in gradients]

    assert reaches("semantic") == reaches("emotional") == [True, False, False]
    assert reaches("discriminators") == [False, True, True]


def test_an_interrupted_run_resumes_to_the_same_weights(inputs, language_model, labeller, tmp_path, monkeypatch):
    def train(name):
        tiny.train_ecc_layer(inputs, language_model, labeller, tmp_path / name, "--steps", 6, *ADVERSARIAL)
        return (tmp_path / name / checkpoints.ECC_LAYER).read_bytes()

    unbroken, save, saved_steps = train("unbroken"), torch.save, []

    def save_or_interrupt(state, path):
        saved_steps.append(state["step"])
        if len(saved_steps) == 4:
            raise RuntimeError("power cut")
        save(state, path)

    monkeypatch.setattr(loop, "SAVE_EVERY_S", 0)
    monkeypatch.setattr(torch, "save", save_or_interrupt)
    with pytest.raises(RuntimeError, match="power cut"):
        train("broken")
    assert train("broken") == unbroken
    assert saved_steps == [1, 2, 3, 4, 4, 5, 6]


def test_training_never_overwrites_another_run(inputs, language_model, capsys):
    before = (language_model / checkpoints.LANGUAGE_MODEL).read_bytes()
    flags = [f"--base-model={inputs / 'gpt2'}", f"--data={inputs / 'dialogues.jsonl'}", f"--out={language_model}"]
    assert main(["train", "language-model", "--steps=1", *flags]) == 1
    assert "choose another --out" in capsys.readouterr().err
    assert (language_model / checkpoints.LANGUAGE_MODEL).read_bytes() == before


def test_emphasis_goes_to_the_first_token_that_shows_the_emotion():
    happy, sad, plain = 1, 2, 3
    evidence = emphasis.emotion_evidence([[(plain, happy)] * 500, [(plain, sad)] * 500], 4)
    reply = (plain, happy, happy)
    batch = Batch.of([Prompt((0, 0), emotion=1), Prompt((0, 0))], [reply[:-1]] * 2, CPU)
    weights = emphasis.emotion_gains(batch.reply, torch.tensor(reply * 2), evidence).exp()
    assert weights.tolist() == pytest.approx([1, 2, 1, 1, 1, 1], abs=0.05)


def test_topics_favour_replies_and_tokens_that_take_up_the_context(encoder):
    pairs = [("My dog ran off.", "Is the dog back?"), ("My dog ran off.", "Is it back?"), ("I burnt a cake.", "Oh.")]
    embeddings = torch.randn(encoder.tokenizer.get_vocab_size(), 512, generator=torch.Generator().manual_seed(0))
    topics = Topics(embeddings, encoder, ["My. Is the it back? I a. Oh."] * 300)
    assert topics.most_topical(pairs, 0.3) == pairs[:1]
    swaps = Swaps(topics, pairs, ["joy", "neutral", "neutral"])
    assert swaps.context_for("What a cake!", "joy", random.Random(0)) == ("I burnt a cake.",)
    assert swaps.context_for("What a cake!", "neutral", random.Random(0)) == ("My dog ran off.",)

    def gain(text):
        reply = encoder.encode(text)
        batch = Batch.of([encoder.prompt([encoder.encode("My dog ran off.")])], [reply], CPU)
        return emphasis.topic_gains(batch, torch.tensor([*reply, encoder.separator]), topics.vectors).sum()

    assert gain("the dog") > gain("the cake") + 0.15
    assert gain("the dog dog") < 1.4 * gain("the dog")


def test_saying_a_word_of_weight_again_is_penalised_unless_the_true_reply_does():
    vectors, dog, the = torch.eye(20), 1, 2
    vectors[the] *= 0.1
    reply, targets = Batch.of([Prompt((0, 0))], [(dog, the, dog)], CPU).reply, torch.tensor([dog, the, dog, 0])

    def chances(token):
        sure = (50 * torch.eye(20)[[token] * 4]).log_softmax(1)
        return (emphasis.repeat_chances(reply, sure, targets, vectors) > 0.5).tolist()

    assert chances(dog) == [False, True, False, True]
    assert chances(the) == [False] * 4


def test_a_warm_start_goes_on_from_the_layer_that_a_checkpoint_has(inputs, checkpoint, labeller, tmp_path):
    tiny.train_ecc_layer(inputs, checkpoint, labeller, tmp_path, "--warm-start", "--steps", 2)
    before, after = (checkpoints.load_eccrg(folder).ecc.emotion.weight for folder in (checkpoint, tmp_path))
    assert 0 < (after - before).norm() < 0.2 * before.norm()
    assert checkpoints.backbone_fingerprint(tmp_path) == checkpoints.backbone_fingerprint(checkpoint)
    assert {"ecc_layer", "ecc_layer_2"} <= set(checkpoints.CheckpointConfig.load(tmp_path).training)


def test_a_discriminator_learns_from_a_teacher_through_adapters(components, tmp_path):
    sources = "--rewrites", components / "rewrites.jsonl", "--unlabelled", components / "dialogues.jsonl"
    flags = "--teacher", components / "discriminator", "--steps", 150, "--learning-rate", 5e-3, "--out", tmp_path
    tiny.run("train", "discriminator", "--base-model", components / "roberta", *sources, *flags)
    assert LocalDiscriminator(tmp_path).logits(list(REWRITES[0].values())).argmax(1).tolist() == [0, 1, 2]


def test_a_generators_adapter_and_fillers_reach_its_version(components, tmp_path):
    sources = "--data", components / "dialogues.jsonl", "--discriminator", components / "discriminator"
    flags = "--base-model", components / "gpt2", "--steps", 3, "--fillers", "lol", "--out", tmp_path / "run"
    tiny.run("train", "neutral-generator", *sources, *flags)
    tiny.run("export", "--checkpoint", tmp_path / "run", "--repository", tmp_path)
    assert Manifest.load(tmp_path / "neutral_generator" / "1").fillers == ["lol"]


def test_goemotions_polarities_leave_out_ambiguous_and_mixed_rows(tmp_path):
    rows = {"a": "joy love", "b": "neutral", "c": "anger", "d": "joy anger", "e": "surprise", "f": "joy surprise"}
    ids = {text: ",".join(str(GOEMOTIONS.index(name)) for name in names.split()) for text, names in rows.items()}
    (tmp_path / "dev.tsv").write_text("".join(f"{text}\t{labels}\tid\n" for text, labels in ids.items()))
    assert read_goemotions_polarities(tmp_path / "dev.tsv") == [("a", 0), ("b", 1), ("c", 2)]
