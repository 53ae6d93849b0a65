"""The agents, actions and notification channels that routines may name."""

from typing import Annotated, Literal

from pydantic import Field, SecretStr

from wakegate.routine.strict import Strict


class TargetSettings(Strict):
    timeout_seconds: float = Field(300, gt=0)
    completion: Literal["reply", "callback"] = "reply"
    may_set: tuple[Literal["watchedEntities", "wakeGate"], ...] = ()


class HttpSettings(TargetSettings):
    kind: Literal["http"]
    url: SecretStr
    secret: SecretStr | None = None


class CommandSettings(TargetSettings):
    kind: Literal["command"]
    argv: tuple[str, ...] = Field(min_length=1)


class ChannelSettings(Strict):
    url: SecretStr


AgentSettings = Annotated[HttpSettings | CommandSettings, Field(discriminator="kind")]
ActionSettings = Annotated[HttpSettings | CommandSettings, Field(discriminator="kind")]
