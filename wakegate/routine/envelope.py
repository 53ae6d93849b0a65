"""What a woken target is sent."""

from typing import Any

from wakegate.routine.context import Context, iso
from wakegate.routine.verdict import Cause, Verdict


def envelope(wake_id: str, cause: Cause, verdict: Verdict, context: Context) -> dict[str, Any]:
    routine, config, owner = context.routine, context.routine.config, context.routine.owner
    user = owner and {"id": owner.id, "name": owner.name, "email": owner.email, "timezone": owner.timezone}
    return {
        "wakeId": wake_id,
        "decidedAt": iso(context.now),
        "lastWokenAt": context.last_woken_at and iso(context.last_woken_at),
        "lastRunAt": context.last_run_at and iso(context.last_run_at),
        "lastCheckedAt": context.last_checked_at and iso(context.last_checked_at),
        "routine": {"id": routine.id, "name": routine.name},
        "user": user,
        "trigger": cause,
        "decidedByTier": verdict.tier,
        "reason": verdict.reason,
        "message": routine.message,
        "payload": routine.payload,
        "workstreamKey": config.workstream_key,
        "wakeReason": config.wake_reason,
        "resumeState": config.resume_state,
        "deltas": {alias: delta.as_json() for alias, delta in context.deltas.items()},
        "signals": [signal.as_json() for signal in context.signals],
    }
