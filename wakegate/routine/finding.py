"""One line of `wakegate doctor`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Finding:
    subject: str
    """Such as `entity "Support Tickets"`."""
    level: Literal["ok", "warning", "problem"]
    detail: str
    mend: str = ""
