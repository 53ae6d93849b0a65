"""One model of the settings, ready to be called. Importing this imports pydantic-ai."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, TypeVar, cast

from pydantic_ai.direct import model_request
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    TextPart,
    UserPromptPart,
)
from pydantic_ai.models import Model, ModelRequestParameters, decision
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings

from wakegate.llm.answers import without_thoughts
from wakegate.llm.bill import Bill
from wakegate.llm.chain import Link
from wakegate.llm.errors import ModelFailed, Unreadable
from wakegate.llm.meter import Meter
from wakegate.llm.provider import build
from wakegate.llm.request import Request, Tuning
from wakegate.settings.root import Settings
from wakegate.store.database import Store

T = TypeVar("T")

_UNFINISHED = {
    "length": "the answer was cut off at the token limit",
    "content_filter": "the model refused to answer",
    "error": "the provider ended the answer with an error",
    # Some servers' own words, which pydantic-ai passes on without knowing them.
    "max_tokens": "the answer was cut off at the token limit",
    "abort": "the provider broke the answer off",
}


class Client:
    def __init__(self, name: str, settings: Settings, store: Store) -> None:
        self._own = settings.models[name]
        self.model = build(name, self._own)
        # pydantic-ai drops a <think> that is never closed, which would let a draft pass for the answer.
        self._verbatim = copy(self.model)
        self._verbatim.profile = self.model.profile | {"thinking_tags": ("\0\1", "\0\2")}
        self.meter = Meter(self._own, settings, store)

    @property
    def decides(self) -> bool:
        """A decision model gives probabilities, and writes no text."""
        return isinstance(self.model, decision.DecisionModel)

    async def decide(
        self, link: Link, bill: Bill, state: str, question: str, options: dict[str, str] | None
    ) -> float | str:
        """The likelihood of yes, from 0 to 100, or the key of one of the options."""
        asked: decision.DecisionQuestion = decision.NoulQuestion(instructions=question)
        if options:
            asked = decision.ChoiceQuestion(instructions=question, criteria=dict(options))
        model = cast(decision.DecisionModel[Any], self.model)
        settings = cast(decision.DecisionModelSettings, self.settings(Tuning()))
        async with self.meter.call(link, bill) as reading:
            response = await model.decide(
                decision.DecisionRequest(state=state, questions={"wake": asked}), settings
            )
            answer = response.answers["wake"]
            reading.take(response.usage, response.model_name, question + state, "")
            if isinstance(answer, decision.NoulAnswer) and not options and 0 <= answer.noul <= 1:
                return round(answer.noul * 100, 9)
            if isinstance(answer, decision.ChoiceAnswer) and answer.choice in (options or ()):
                return answer.choice
            raise Unreadable("the answer does not fit the question")

    async def chat(self, link: Link, bill: Bill, request: Request, read: Callable[[str], T]) -> T:
        """`read` takes the answer's text, and raises Unreadable where it is of no use."""
        if self.decides:
            raise ModelFailed(f'model "{link.name}" is a decision model, and a prompt needs a chat model')
        parameters = ModelRequestParameters()
        if (
            request.schema
            and self._own.native_output
            and self.model.profile.get("supports_json_schema_output")
        ):
            shape = OutputObjectDefinition(request.schema, name="answer")
            parameters = ModelRequestParameters(output_mode="native", output_object=shape)
        async with self.meter.call(link, bill, request.tuning.timeout) as reading:
            response = await model_request(
                self._verbatim,
                _messages(request),
                model_settings=self.settings(request.tuning),
                model_request_parameters=parameters,
            )
            text = "\n".join(part.content for part in response.parts if isinstance(part, TextPart))
            reading.take(response.usage, response.model_name, request.system + "".join(request.turns), text)
            _require_finished(response)
            return read(without_thoughts(text, is_prose=read is str))

    def settings(self, tuning: Tuning) -> ModelSettings:
        values: dict[str, Any] = {**self._own.parameters, **tuning.parameters}
        # An SDK's own retries would go unrecorded, and past the shared back-off.
        if "max_retries" not in self.model.unsupported_settings:
            values["max_retries"] = 0
        if tuning.level and self._own.send_effort:
            values["thinking"] = tuning.level
            # pydantic-ai drops the effort for models that it does not know, as on most local servers.
            if self._own.base_url and not self.model.profile.get("supports_thinking"):
                values["openai_reasoning_effort"] = tuning.level
        return cast(ModelSettings, values)


class Metered(WrapperModel):
    """For a pydantic-ai Agent: each request of a run passes the meter. Streaming does not."""

    def __init__(self, client: Client, link: Link, bill: Bill, tuning: Tuning) -> None:
        super().__init__(client.model)
        self._client, self._link, self._bill, self._tuning = client, link, bill, tuning

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        settings = self._client.settings(self._tuning) | (model_settings or {})
        async with self._client.meter.call(self._link, self._bill, self._tuning.timeout) as reading:
            response = await super().request(messages, settings, model_request_parameters)
            reading.take(response.usage, response.model_name, messages, response.parts)
            _require_finished(response)
            return response


def in_turn(models: Sequence[Metered]) -> Model:
    return models[0] if len(models) == 1 else FallbackModel(*models, fallback_on=(ModelFailed,))


def _messages(request: Request) -> list[ModelMessage]:
    first, *rest = request.turns
    opening = [SystemPromptPart(request.system)] if request.system else []
    messages: list[ModelMessage] = [ModelRequest([*opening, UserPromptPart(first)])]
    for said, reply in zip(rest[::2], rest[1::2], strict=True):
        messages += [ModelResponse([TextPart(said)]), ModelRequest([UserPromptPart(reply)])]
    return messages


def _require_finished(response: ModelResponse) -> None:
    raw = (response.provider_details or {}).get("finish_reason")
    if cause := _UNFINISHED.get(response.finish_reason or "") or _UNFINISHED.get(str(raw)):
        raise Unreadable(cause)
