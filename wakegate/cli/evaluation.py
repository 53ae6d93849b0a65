"""`wakegate eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from wakegate.operations.evaluation import Evaluation, Rates


def evaluate(
    file: Annotated[Path, typer.Argument(help="The question or prompt, and labelled cases: YAML or JSON.")],
    model: Annotated[str | None, typer.Option(help="A model of the settings. Default: the gate's.")] = None,
    recall: Annotated[
        float, typer.Option(min=0, max=1, help="The recall that the threshold must meet.")
    ] = 0.95,
    config: Annotated[Path | None, typer.Option("--config", "-c", help="The settings file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Score a tier 2 question or a tier 3 prompt on labelled cases."""
    import asyncio
    from contextlib import closing

    from wakegate.daemon import logs
    from wakegate.llm.models import Models
    from wakegate.operations import evaluation
    from wakegate.settings.load import load_settings
    from wakegate.store.database import Store
    from wakegate.store.schema import require_current

    async def score(models: Models) -> "Evaluation":
        try:
            return await evaluation.evaluate(models, examples, model, recall)
        finally:
            await models.close()

    logs.configure("error")
    examples, settings = evaluation.read_examples(file), load_settings(config)
    with closing(Store(settings.database_url.get_secret_value())) as store:
        require_current(store)
        found = asyncio.run(score(Models(settings, store)))
    typer.echo(found.model_dump_json(indent=2) if as_json else "\n".join(_lines(found, recall)))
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
