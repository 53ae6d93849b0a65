"""Why a delivery failed, in words that are safe to keep."""

from pydantic_core import from_json

from wakegate.settings.secrets import hidden
from wakegate.settings.targets import TargetSettings
from wakegate.targets.protocol import Wake

SHOWN_CHARS = 800
READ_BYTES = 16 * 1024
"""Far more than is shown, so that a secret is whole when it is looked for."""


def cleaned(text: str, settings: TargetSettings, wake: Wake | None = None) -> str:
    """One printable line without the target's secrets or the run's callback token."""
    secrets = list(settings.secrets())
    if wake and settings.completion == "callback":
        secrets.append(from_json(wake.body).get("callback", {}).get("token", ""))
    return hidden(text, secrets)


def innermost(error: BaseException) -> BaseException:
    """SDKs on task groups wrap what went wrong in layers of exception groups."""
    return innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def in_words(error: BaseException) -> str:
    error = innermost(error)
    return str(error) or type(error).__name__


def may_pass(status: int) -> bool:
    """Whether a later attempt may get another answer than this HTTP status."""
    return status in (408, 429) or status >= 500
