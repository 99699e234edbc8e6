"""`affectserve generate` and `affectserve chat`."""

import contextlib
import dataclasses
import sys
import typing
from collections.abc import Sequence
from dataclasses import dataclass

from affect.v1 import affect_service_pb2 as pb
from affect_server.calling import SamplingSettings, as_json, explaining_failures
from affect_server.client import Client, Emotion, Options
from affect_server.errors import AffectError
from affect_server.flags import flag

EMOTIONS = typing.get_args(Emotion)
CHAT_HELP = (
    "/emotion NAME sets the emotion, /content TEXT the next reply's content; /reset forgets the dialogue; /quit ends."
)


@dataclass(frozen=True, kw_only=True)
class TalkSettings(SamplingSettings):
    emotion: str | None = flag(f"the emotion to show; the shipped ones are {', '.join(EMOTIONS)}", None)
    control_strength: float | None = flag("from 0, the dialogue model alone, to 2 (default: 1)", None)
    best_of: int | None = flag("write up to 8 replies, and print the best (default: 1)", None)
    content: str | None = flag("a phrase to work into the reply", None)
    require_content: bool = flag("guarantee that the reply holds the content", False)


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(TalkSettings):
    context: tuple[str, ...] = flag("the dialogue so far, one argument for each turn, oldest first", positional=True)


def generate(settings: GenerateSettings) -> None:
    with Client(settings.server, access=settings) as client:
        _print_reply(client, settings.context, settings, warn=True)


def chat(settings: TalkSettings) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        print(CHAT_HELP, file=sys.stderr)
    turns: list[str] = []
    with Client(settings.server, access=settings) as client, contextlib.suppress(EOFError):
        while (line := input("> " if interactive else "").strip()) != "/quit":
            command, _, argument = line.partition(" ")
            argument = argument.strip()
            if command == "/emotion":
                try:  # the server knows which there are
                    with explaining_failures(settings.server):
                        client.generate(
                            "Hi", emotion=argument or None, max_tokens=1, model_versions=settings.model_versions
                        )
                    settings = dataclasses.replace(settings, emotion=argument or None)
                except AffectError as error:
                    print(f"error: {error}", file=sys.stderr)
            elif command == "/content":
                settings = dataclasses.replace(settings, content=argument)
            elif command == "/reset":
                turns.clear()
            elif command == "/help":
                print(CHAT_HELP, file=sys.stderr)
            elif line:
                try:
                    asked = dataclasses.replace(
                        settings, require_content=settings.require_content and bool(settings.content)
                    )
                    reply = _print_reply(client, [*turns, line], asked, warn=False)
                except AffectError as error:
                    if not interactive:
                        raise
                    print(f"error: {error}", file=sys.stderr)  # the dialogue so far is kept
                else:
                    turns += [line, reply] if reply.strip() else [line]
                    settings = dataclasses.replace(settings, content=None)


def _print_reply(client: Client, context: Sequence[str], settings: TalkSettings, warn: bool) -> str:
    text = ""
    with explaining_failures(settings.server):
        for message in client.stream(context, **settings.options(Options)):
            text += message.text
            if not settings.json:
                print(message.text, end="", flush=True)
    message.text = text
    print(as_json(message) if settings.json else "", flush=True)
    if message.finish_reason == pb.FINISH_REASON_FLAGGED:
        print("note: the screener held back the rest of this reply", file=sys.stderr)
    if warn and message.dropped_turn_count:
        print(f"note: the oldest {message.dropped_turn_count} turns did not fit and were left out", file=sys.stderr)
    return text
