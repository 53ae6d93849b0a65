"""How good each gate is, by the `useful` replies of its target and by its shadow runs."""

from datetime import timedelta

from pydantic import Field

from wakegate.daemon.parts import Parts
from wakegate.operations.lookup import routine_in
from wakegate.operations.results import Result, check_limit
from wakegate.routine.errors import Invalid
from wakegate.store import history
from wakegate.store.listing import Scope


class Quality(Result):
    routine_id: str
    routine_name: str
    wakes: int = Field(0, description="That succeeded, not counting those by hand.")
    rated: int = Field(0, description="Whose reply said whether it was useful.")
    wasted: int = Field(0, description="The gate said yes, and the reply said not useful.")
    wasted_usd: float = 0
    shadowed: int = Field(0, description="Made while the gate was a shadow.")
    shadow_skips: int = Field(0, description="That the shadow gate would have skipped.")
    missed: int = Field(0, description="The shadow gate said no, and the reply said useful.")


def gate_quality(parts: Parts, reference: str, *, days: float = 30, scope: Scope | None = None) -> Quality:
    with parts.store.read() as tx:
        row = routine_in(tx, reference, scope)
        found = history.gate_quality(tx, row.id, tx.now - span(days), 1)
    return Quality.model_validate(found[0]) if found else Quality(routine_id=row.id, routine_name=row.name)


def worst_gates(parts: Parts, *, days: float = 30, limit: int = 20) -> list[Quality]:
    """Of the routines with a rated or a shadow wake: most missed first, then most wasted."""
    check_limit(limit)
    with parts.store.read() as tx:
        return list(map(Quality.model_validate, history.gate_quality(tx, None, tx.now - span(days), limit)))


def span(days: float) -> timedelta:
    if not 0 < days <= 36_500:
        raise Invalid("days: it is more than 0, and at most 36,500")
    return timedelta(days=days)
