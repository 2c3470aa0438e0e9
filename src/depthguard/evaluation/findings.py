"""What an evaluation says about itself."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["failure", "warning", "ok"]


@dataclass(frozen=True)
class Finding:
    level: Level
    title: str
    text: str
    guard: str | None = None  # None if it concerns the whole run
