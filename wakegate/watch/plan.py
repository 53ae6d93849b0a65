"""Which subscriptions a routine should have, given those that it has."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from wakegate.routine import config
from wakegate.routine.routine import Routine
from wakegate.store.subscriptions import State, Subscription
from wakegate.store.watches import Spec, Watch


def spec_of(routine: Routine, wanted: config.Watch) -> Spec:
    owner = routine.owner if routine.owner and routine.owner.db_role else None
    return Spec(
        wanted.entity_name.casefold(),
        wanted.extra_filter.strip(),
        tuple(sorted(set(wanted.watch_columns))),
        tuple(sorted(set(wanted.ignore_actors))),
        wanted.include_record_changes,
        owner.db_role if owner else None,
        owner.id if owner else None,
    )


def may_show(watch: Watch, spec: Spec) -> bool:
    """Whether a watch's changes are of the same entity, and were read with the same rights."""
    same = (watch.entity, watch.role) == (spec.entity, spec.role)
    return same and (not spec.role or watch.spec.user_id == spec.user_id)


def plan(routine: Routine, current: Sequence[Subscription]) -> list[Subscription]:
    """Those that are kept, perhaps amended, and new ones, whose ids are 0."""
    watched = routine.config.watched_entities
    specs = {each.key: spec_of(routine, each) for each in watched}
    inherited, planned = _inherit(specs, current), []
    for wanted in watched:
        spec, on_change = specs[wanted.key], routine.config.trigger.on_change
        text, is_served = spec.text, False
        for each in inherited.get(wanted.key, ()):
            each = each._replace(alias=wanted.key, on_change=on_change)
            serves = each.watch.spec_text == text and each.include_existing >= wanted.include_existing
            if each.state == "closed":
                planned.append(each)
            elif serves and not is_served:
                state: State = "new" if each.state == "new" else "open"
                planned.append(each._replace(state=state, include_existing=wanted.include_existing))
                is_served = True
            elif each.state != "new":
                planned.append(each._replace(state="closing"))
        if not is_served:
            watch = Watch(0, spec.entity, spec.role, text)
            planned.append(
                Subscription(
                    watch, routine.id, wanted.key, on_change, wanted.include_existing, routine.saved_at
                )
            )
    return planned


def _inherit(specs: dict[str, Spec], current: Sequence[Subscription]) -> dict[str, list[Subscription]]:
    """Give each alias the subscriptions that it had, or those of an alias that is gone: it was renamed."""
    free, inherited = defaultdict(list), {}
    for each in current:
        free[each.alias].append(each)
    preferences: tuple[Callable[[str, Subscription], bool], ...] = (
        lambda alias, newest: newest.alias == alias,
        lambda alias, newest: newest.watch.spec_text == specs[alias].text,
        lambda alias, newest: True,
    )
    for fits in preferences:
        for alias, spec in specs.items():
            for old, group in list(free.items()):
                if alias not in inherited and may_show(group[-1].watch, spec) and fits(alias, group[-1]):
                    inherited[alias] = free.pop(old)
    return inherited
