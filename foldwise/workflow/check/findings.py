"""What a check has to say."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    """An error is surely wrong: a leak, or a submission that cannot be made. A warning may be intended."""

    level: Level
    message: str


def error_if(surely_wrong: bool) -> Level:
    if surely_wrong:
        return "error"
    return "warning"
