"""The ladder of tiers: given what changed, whether to wake."""

from typing import Any

from wakegate.gate.climb import Climb
from wakegate.gate.model_tiers import ModelTiers
from wakegate.llm.models import Models
from wakegate.routine.config import Gate
from wakegate.routine.context import Context
from wakegate.routine.errors import Invalid
from wakegate.routine.expression.program import ExpressionError, compile_expression
from wakegate.routine.routine import Routine
from wakegate.routine.verdict import Step, Verdict
from wakegate.settings.root import Settings

Memo = dict[str, Any] | None

_UNCHANGED = Step("skipIfUnchanged", "no", "nothing changed", (("totalChangedCount", 0),))
QUIET = Verdict("skip", "Tier0", _UNCHANGED.detail, (_UNCHANGED,))


def sleeps_through_quiet(gate: Gate) -> bool:
    """Whether the verdict is QUIET whenever no row changed and no signal came."""
    return gate.skip_if_unchanged and not gate.always_wake_if


class Ladder:
    def __init__(self, settings: Settings, models: Models) -> None:
        self._retry = settings.retry
        self._model_tiers = ModelTiers(models)

    def verify(self, routine: Routine) -> None:
        """Raise Invalid for a gate that cannot work. With models it reads the store, so use a thread."""
        gate = routine.config.wake_gate
        for name, text in (("alwaysWakeIf", gate.always_wake_if), ("tier1Expression", gate.tier1_expression)):
            try:
                if text:
                    compile_expression(text, routine.config.aliases)
            except Invalid as error:
                raise Invalid(_placed(name, error)) from None
        if gate.uses_models:
            self._model_tiers.verify(routine)

    def climb(self, context: Context, memo: Memo = None) -> Verdict | None:
        """The verdict if it takes no model, else None."""
        return self._without_models(self._start(context, memo), explained=False)

    async def ask(self, context: Context, memo: Memo = None) -> Verdict:
        """The whole ladder. `memo` is that of the routine's previous verdict."""
        climb = self._start(context, memo)
        return self._without_models(climb, explained=False) or await self._model_tiers.ask(climb)

    async def explain(self, context: Context, *, models: bool = False) -> Verdict:
        """A dry run, with the value of each part of an expression. Without `models`, it stops before them."""
        climb = self._start(context, None)
        if verdict := self._without_models(climb, explained=True):
            return verdict
        return await self._model_tiers.ask(climb, dry=True) if models else self._model_tiers.pass_over(climb)

    def _start(self, context: Context, memo: Memo) -> Climb:
        if not memo:
            return Climb(context, self._retry)
        return Climb(context, self._retry, memo.get("attempts", 0), dict(memo.get("answers", {})))

    def _without_models(self, climb: Climb, *, explained: bool) -> Verdict | None:
        context, gate = climb.context, climb.context.routine.config.wake_gate
        if gate.always_wake_if:
            step = _evaluate("alwaysWakeIf", gate.always_wake_if, context, explained)
            if step.answer == "error":
                return climb.fail("Tier1", step, context.now)
            # "Unread" wakes too: a later tier's no might veto the very row that this looks for.
            if step.answer != "no":
                return Verdict("wake", "Tier1", step.detail, (step,))
            climb.steps.append(step)
            climb.reason = "the routine is due, and no tier may skip it"
        if gate.skip_if_unchanged:
            if not (count := context.changed_count):
                return Verdict("skip", "Tier0", QUIET.reason, (*climb.steps, _UNCHANGED))
            detail = "1 change" if count == 1 else f"{count} changes"
            climb.take("Tier0", Step("skipIfUnchanged", "yes", detail, (("totalChangedCount", count),)))
        if gate.tier1_expression:
            step = _evaluate("tier1Expression", gate.tier1_expression, context, explained)
            if step.answer == "error":
                return climb.fail("Tier1", step, context.now)
            if verdict := climb.take("Tier1", step):
                return verdict
        return None if gate.uses_models else climb.wake()


def _evaluate(name: str, text: str, context: Context, explained: bool) -> Step:
    variables = context.variables()
    try:
        expression = compile_expression(text, context.routine.config.aliases)
        result = expression.evaluate(variables, context.now)
        values = tuple(expression.explain(variables, context.now)) if explained else ()
    except (ExpressionError, Invalid) as error:
        return Step(name, "error", _placed(name, error))
    if result.truthy:
        return Step(name, "yes", f"{name} is true: {text}", values)
    if result.read_truncated:
        return Step(name, "unread", f"{name} is false of the rows that it read, but some were unread", values)
    return Step(name, "no", f"{name} is false: {text}", values)


def _placed(name: str, error: Exception) -> str:
    return f"{name}, {error}" if str(error).startswith(("column", "line")) else f"{name}: {error}"
