import shutil

import pytest

import tiny
import tiny_rdr
import tiny_screener
from affect_loadtest.local import local_service
from affect_server.client import Client
from affect_server.prompt import PromptEncoder
from affect_training.emotions import SENTENCES


@pytest.fixture(scope="session")
def encoder():
    return PromptEncoder(tiny.make_tokenizer(), SENTENCES)


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    tiny.make_inputs(folder)
    return folder


@pytest.fixture(scope="session")
def labeller(inputs):
    tiny.train_classifier(inputs, inputs / "labeller")
    return inputs / "labeller"


@pytest.fixture(scope="session")
def language_model(inputs):
    tiny.train_language_model(inputs, inputs / "lm", "--lora-rank", 0, "--steps", 150, "--learning-rate", 3e-3)
    return inputs / "lm"


@pytest.fixture(scope="session")
def checkpoint(inputs, language_model, labeller):
    tiny.train_ecc_layer(inputs, language_model, labeller, inputs / "ecc", "--steps", 150, "--learning-rate", 2e-3)
    tiny.run("train", "drafter", "--ecc-layer", inputs / "ecc", "--steps", 200, "--out", inputs / "eccrg")
    return inputs / "eccrg"


@pytest.fixture(scope="session")
def components(tmp_path_factory):
    """A folder with the inputs and checkpoints of the retrieval flow and the screener."""
    folder = tmp_path_factory.mktemp("components")
    tiny_rdr.train_all(folder)
    tiny_screener.train(folder)
    return folder


@pytest.fixture(scope="session")
def exported(checkpoint, components, tmp_path_factory):
    """Both flows. Version 1 of the retriever has the starter bank, and version 2 the toy one."""
    folder = tmp_path_factory.mktemp("exported")
    tiny.run("export", "--checkpoint", checkpoint, "--repository", folder)
    tiny_rdr.export_all(components, folder)
    tiny.run("index", tiny_rdr.write_bank(components / "bank.csv"), "--repository", folder)
    return folder


@pytest.fixture
def repository(exported, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(exported, tmp_path / "repository")


@pytest.fixture(scope="session")
def served(exported, tmp_path_factory):
    return shutil.copytree(exported, tmp_path_factory.mktemp("served") / "repository")


@pytest.fixture(scope="session")
def service(served):
    with local_service(served) as running:
        yield running


@pytest.fixture(scope="session")
def copy_settled(service, served, tmp_path_factory):
    return lambda: shutil.copytree(served, tmp_path_factory.mktemp("settled") / "repository")


@pytest.fixture
def settled(copy_settled):
    """A copy whose versions have been through their trials, so that it starts sooner."""
    return copy_settled()


@pytest.fixture
def client(service):
    with Client(service.address) as connected:
        yield connected
