"""The prompts of tier 3, Prompt targets and loop agents."""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa
from pydantic import ValidationError
from pydantic_core import to_json

from wakegate.routine.config import read_object
from wakegate.routine.errors import Invalid, causes, did_you_mean
from wakegate.routine.prompt import Prompt
from wakegate.store.database import Tx
from wakegate.store.dialect import ID, JSON_TEXT, insert
from wakegate.store.tables import BOOLEAN, FLOAT, INTEGER, TEXT, table

_JSON = ("parameters", "output_schema", "children")
prompt = table(
    "prompt",
    {
        ID: "id",
        TEXT: "name description template role model",
        JSON_TEXT: " ".join(_JSON),
        INTEGER: "effort output_retries",
        FLOAT: "timeout_seconds",
        BOOLEAN: "include_changes",
    },
)
p = prompt.c


def find(tx: Tx, reference: str) -> Prompt:
    """By name or by id."""
    reference = reference.strip()
    matches = (p.name == reference) | (sa.func.lower(sa.cast(p.id, TEXT)) == reference.lower())
    row = tx.run(sa.select(prompt).where(matches).order_by(p.name != reference)).first()
    if row is None:
        raise Invalid(f'no prompt has the name or id "{reference}"{did_you_mean(reference, names(tx))}')
    return _read(row)


def names(tx: Tx) -> list[str]:
    return list(tx.run(sa.select(p.name).order_by(p.name)).scalars())


def every(tx: Tx) -> list[Prompt]:
    return [_read(row) for row in tx.run(sa.select(prompt).order_by(p.name))]


def upsert(tx: Tx, prompts: Iterable[Prompt]) -> None:
    """By name; a prompt keeps its id."""
    for each in prompts:
        values = {name: getattr(each, name) for name in Prompt.model_fields}
        given = each.model_dump(exclude_defaults=True)
        values |= {name: to_json(given[name]).decode() if name in given else None for name in _JSON}
        statement = insert(tx.postgres, prompt).values(values)
        tx.run(statement.on_conflict_do_update(index_elements=["name"], set_=values))


def _read(row: sa.Row[Any]) -> Prompt:
    values = {name: value for name, value in row._asdict().items() if name != "id"}
    try:
        return Prompt.model_validate(
            values | {name: read_object(name, values[name]) or None for name in _JSON}
        )
    except ValidationError as error:
        raise Invalid(f'prompt "{row.name}": {causes(error)}') from None
    except Invalid as error:
        raise Invalid(f'prompt "{row.name}": {error}') from None
