"""`wakegate eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wakegate.cli.options import Config, Json

if TYPE_CHECKING:
    from wakegate.operations.evaluation import Evaluation, Rates


def evaluate(
    file: Annotated[Path, typer.Argument(help="The question or prompt, and labelled cases: YAML or JSON.")],
    model: Annotated[str | None, typer.Option(help="A model of the settings. Default: the gate's.")] = None,
    recall: Annotated[
        float, typer.Option(min=0, max=1, help="The recall that the threshold must meet.")
    ] = 0.95,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Score a tier 2 question or a tier 3 prompt on labelled cases."""
    import asyncio

    from wakegate.cli import screen
    from wakegate.cli.session import opened
    from wakegate.operations import evaluation

    async def score() -> "Evaluation":
        try:
            return await evaluation.evaluate(parts.models, examples, model, recall)
        finally:
            await parts.models.close()

    examples = evaluation.read_examples(file)
    with opened(config) as parts:
        found = asyncio.run(score())
    if as_json:
        screen.json(found)
    else:
        screen.say("\n".join(_lines(found, recall)))
    raise typer.Exit(1 if found.errors else 0)


def _lines(found: "Evaluation", wanted: float) -> list[str]:
    kinds = {None: "error", False: "missed", True: "needless"}
    wrong = [f"{kinds[c.woke]:9} {c.name}: {c.reason}" for c in found.cases if c.woke != c.should_wake]
    lines = [
        *wrong,
        f'{len(found.cases)} cases on model "{found.model}"; {found.errors} errors, left out of the rates',
        _rates(found.rates),
        f"tokens {found.tokens:,}" + (f", cost ${found.cost_usd:.4f}" if found.cost_usd else ""),
    ]
    if found.rates_at_threshold:
        lines.append(
            f"highest threshold for a recall of {wanted:.0%}: wakeIfAtLeast {found.threshold:.12g} "
            f"({_rates(found.rates_at_threshold)})"
        )
    return lines


def _rates(rates: "Rates") -> str:
    shares = {"recall": rates.recall, "precision": rates.precision, "skip rate": rates.skip_rate}
    return ", ".join(f"{name} {'n/a' if share is None else f'{share:.0%}'}" for name, share in shares.items())
