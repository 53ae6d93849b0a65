"""The name under which an entity's log and triggers are kept."""

import re
from hashlib import sha256

CHANNEL = "wakegate_capture"


def slug(entity_name: str) -> str:
    """Safe unquoted in any dialect, and short enough for PostgreSQL's 63 bytes with a prefix and a suffix."""
    folded = entity_name.casefold()
    readable = re.sub(r"[^a-z0-9]+", "_", folded)[:28].strip("_")
    return f"{readable}_{sha256(folded.encode()).hexdigest()[:6]}"


def bell(name: str) -> int:
    """The key of the advisory lock by which a listener asks the writers for a NOTIFY."""
    return int.from_bytes(sha256(name.encode()).digest()[:7])


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
