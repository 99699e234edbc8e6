"""Dataclasses that users store as JSON, each with a format version."""

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

from affect_server.errors import AffectError


@dataclass(frozen=True)
class Record:
    """The file that describes a folder."""

    FILE: ClassVar[str]
    KIND: ClassVar[str]  # what the folder is, for messages
    FORMAT_VERSION: ClassVar[int]

    def save(self, folder: Path) -> None:
        fields = {"format_version": self.FORMAT_VERSION} | dataclasses.asdict(self)
        draft = folder / f"{self.FILE}.draft"
        with draft.open("w") as file:
            print(json.dumps(fields, indent=2), file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(folder / self.FILE)  # a reader sees the old file or the new, whole

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            fields = json.loads((folder / cls.FILE).read_text(encoding="utf-8-sig"))
            if (version := fields.pop("format_version")) != cls.FORMAT_VERSION:
                raise AffectError(f"{folder} has {cls.KIND} format {version}; this release reads {cls.FORMAT_VERSION}")
            return cls(**fields)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise AffectError(f"{folder} is not a {cls.KIND}: cannot read {cls.FILE} ({error})") from error
