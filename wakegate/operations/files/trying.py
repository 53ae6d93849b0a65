"""Drafts for `explain` and `backtest`: a routine as a file has it, or a gate with some keys changed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from wakegate.daemon.parts import Parts
from wakegate.operations.definition import Definition
from wakegate.operations.files import formats
from wakegate.operations.files.bundle import read_files
from wakegate.operations.files.planning import assuming_prompts
from wakegate.routine.config import Gate
from wakegate.routine.errors import Invalid, NotFound, did_you_mean
from wakegate.store import listing


@contextmanager
def draft_of(parts: Parts, path: Path, reference: str) -> Iterator[tuple[Definition, str | None]]:
    """The definition, and the id of the stored routine if there is one. Inside, the file's prompts count."""
    bundle = read_files([path])
    for problem in bundle.problems:
        raise Invalid(f"{problem.subject}: {problem.cause}")
    with parts.store.read() as tx:
        stored = listing.find(tx, reference)
    if (name := stored.name if stored else reference) not in bundle.routines:
        raise NotFound(f'{path} has no routine named "{name}"{did_you_mean(name, bundle.routines)}')
    with assuming_prompts(bundle):
        yield bundle.routines[name], stored.id if stored else None


def amended_gate(
    definition: Definition, changes: str | None, expression: str | None, threshold: float | None
) -> dict[str, Any]:
    """The definition's gate. `changes` is a JSON object of its keys, in which null removes one."""
    config = definition.wake_configuration
    own = config.get("wakeGate") if isinstance(config, dict) else None
    try:
        given = formats.from_json(changes) if changes else {}
        if not isinstance(given, dict):
            raise Invalid("write the keys of wakeGate as a JSON object")
        gate = Gate.respell(own if isinstance(own, dict) else {}) | Gate.respell(given)
    except ValueError as error:
        raise Invalid(f"--gate: {error}") from None
    if expression is not None:
        gate["tier1Expression"] = expression
    if threshold is not None:
        if not isinstance(decision := gate.get("tier2Decision"), dict):
            raise Invalid("--threshold: the gate has no tier2Decision")
        gate["tier2Decision"] = decision | {"wakeIfAtLeast": threshold}
    return gate
