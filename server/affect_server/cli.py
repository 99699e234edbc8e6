"""The `affectserve` command. A command's module is imported only when it runs, so each role needs only its extra."""

import argparse
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from affect_server.errors import AffectError
from affect_server.flags import parse_flags


class Command(NamedTuple):
    summary: str
    module: str
    settings: str
    function: str
    extra: str = "all"


Commands = dict[str, "Command | Commands"]
COMMANDS: Commands = {
    "serve": Command("run the service", "affect_server.serve", "ServeSettings", "serve", "server,cpu"),
    "triton": Command("run Triton alone", "affect_server.standalone", "TritonSettings", "run_triton", "server,cpu"),
    "install-triton": Command(
        "install the embedded Triton now, rather than at the first start",
        "affect_server.runtime",
        "InstallSettings",
        "install_triton",
        "server,cpu",
    ),
    "health": Command(
        "fail unless the service is serving", "affect_server.health", "HealthSettings", "check_health", "server"
    ),
    "generate": Command("print one reply", "affect_server.talk", "GenerateSettings", "generate"),
    "chat": Command("hold a conversation", "affect_server.talk", "TalkSettings", "chat"),
    "retrieve": Command(
        "print the stored reply that suits a dialogue", "affect_server.ask", "RetrieveSettings", "retrieve"
    ),
    "rewrite": Command("give a text a polarity", "affect_server.ask", "RewriteSettings", "rewrite"),
    "classify": Command("tell texts' polarities", "affect_server.ask", "ClassifySettings", "classify"),
    "index": Command(
        "make a file's replies the ones to retrieve",
        "affect_server.rdr.indexing",
        "IndexSettings",
        "index",
        "server,cpu",
    ),
    "models": {
        name: Command(summary, "affect_server.models", settings, function, "server")
        for name, summary, settings, function in (
            ("list", "show each version and what it is doing", "AdminSettings", "list_models"),
            ("publish", "try a version, and send it all new requests", "PublishSettings", "publish"),
            ("canary", "try a version, and send it a share of them", "CanarySettings", "publish"),
            ("rollback", "end a canary, or go back to the version before", "RollbackSettings", "rollback"),
        )
    },
    "train": {
        "generate": Command(
            "all stages, from your dialogues to a version of ECCRG",
            "affect_training.own_data",
            "OwnDataSettings",
            "train_generate",
        ),
        "retrieve": Command(
            "all stages, from your dialogues to versions of the retrieval flow",
            "affect_training.own_data",
            "OwnDataSettings",
            "train_retrieve",
        ),
        "base": Command(
            "an untrained GPT-2 for a language that has none",
            "affect_training.new_base",
            "BaseSettings",
            "make_base",
            "train",
        ),
        "classifier": Command(
            "an emotion labeller or judge",
            "affect_training.classifier",
            "ClassifierSettings",
            "train_classifier",
            "train",
        ),
        "language-model": Command(
            "stage 1: tune GPT-2 on dialogue",
            "affect_training.language_model",
            "LanguageModelSettings",
            "train_language_model",
            "train",
        ),
        "ecc-layer": Command(
            "stage 2: train the ECC-layer", "affect_training.ecc_layer", "EccLayerSettings", "train_ecc_layer", "train"
        ),
        "drafter": Command(
            "stage 3: train the drafter that speeds up serving",
            "affect_training.drafting",
            "DrafterSettings",
            "train_drafter",
            "train",
        ),
        "retriever": Command(
            "the sentence encoder that recalls replies",
            "affect_training.rdr.retriever",
            "RetrieverSettings",
            "train_retriever",
            "train",
        ),
        "matcher": Command(
            "SMN or MSN, which rescores them",
            "affect_training.rdr.matching",
            "MatcherSettings",
            "train_matcher",
            "train",
        ),
        "discriminator": Command(
            "the polarity classifier",
            "affect_training.rdr.discriminator",
            "DiscriminatorSettings",
            "train_discriminator",
            "train",
        ),
        "neutral-generator": Command(
            "rewriting, stage 1: complete neutral sentences",
            "affect_training.rdr.generation",
            "NeutralSettings",
            "train_neutral_generator",
            "train",
        ),
        "affective-generator": Command(
            "rewriting, stage 2: write a sentence with a polarity",
            "affect_training.rdr.generation",
            "AffectiveSettings",
            "train_affective_generator",
            "train",
        ),
        "screener": Command(
            "the classifier that holds back abusive replies",
            "affect_training.screener",
            "ScreenerSettings",
            "train_screener",
            "train",
        ),
    },
    "evaluate": Command(
        "score a service or a checkpoint, or compare two",
        "affect_training.evaluation.command",
        "EvaluateSettings",
        "evaluate",
        "train,cpu,loadtest",
    ),
    "export": Command(
        "add model versions from a checkpoint", "affect_export.export", "ExportSettings", "export", "train,cpu"
    ),
    "bench": Command(
        "time the service beside its peers", "affect_loadtest.bench.command", "BenchSettings", "bench", "all,peers"
    ),
    "bench-gpu": Command(
        "check ECCRG's parity and speed on a GPU",
        "affect_loadtest.bench.gpu",
        "GpuBenchSettings",
        "bench_gpu",
        "gpu,train,loadtest",
    ),
    "loadtest": Command(
        "run Locust against the service", "affect_loadtest.loadtest", "LoadtestSettings", "loadtest", "server,loadtest"
    ),
    "drill": Command(
        "put a copy of the service through swaps, faults and overload",
        "affect_loadtest.drill",
        "DrillSettings",
        "drill",
    ),
}


def main(arguments: list[str] | None = None) -> int:
    try:
        function, settings = parse(sys.argv[1:] if arguments is None else arguments)
        function(settings)
    except (AffectError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def parse(
    arguments: list[str], program: str = "affectserve", target: Command | Commands = COMMANDS
) -> tuple[Callable[[Any], None], Any]:
    """A command's function, and the settings to call it with."""
    if isinstance(target, dict):
        parser = argparse.ArgumentParser(program, epilog="Each flag has a variable: --top-p is AFFECTSERVE_TOP_P.")
        choices = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
        for name, command in target.items():
            choices.add_parser(name, help=command.summary if isinstance(command, Command) else " | ".join(command))
        name = parser.parse_args(arguments[:1]).command
        return parse(arguments[1:], f"{program} {name}", target[name])
    try:
        module = importlib.import_module(target.module)
    except ModuleNotFoundError as error:
        raise AffectError(
            f"`{program}` needs {error.name}; install affectserve[{target.extra}], as docs/deploying.md shows"
        ) from error
    parser = argparse.ArgumentParser(program, description=target.summary)
    return getattr(module, target.function), parse_flags(parser, getattr(module, target.settings), arguments)
