"""What a request may say. Anything else is refused by name."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from nibbletune.errors import suggestion
from nibbletune.server import limits
from nibbletune.server.refusals import Refusal

# These change no answer.
_HARMLESS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
_HARMLESS |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _prompts(value: Any) -> Any:
    is_tokens = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_tokens else _listed(value)


_Count = Annotated[int, Field(ge=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Stop = Annotated[str, Field(min_length=1, max_length=limits.STOP_CHARACTERS)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Body(_Strict):
    # What we lack, each with the value that asks for nothing. Some clients always send those.
    _IDLE: ClassVar[dict[str, Any]] = {}

    model: str | None = None

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            value = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise Refusal(f"The body is not valid JSON: {error}.") from None
        given = {
            name: each
            for name, each in cls._fields_in(value).items()
            if name not in _HARMLESS and each is not None and each != cls._IDLE.get(name)
        }
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise cls._refusal(error) from None

    @classmethod
    def _fields_in(cls, value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise Refusal("The body must be a JSON object.")
        return value

    @classmethod
    def _refusal(cls, error: ValidationError) -> Refusal:
        fault = max(error.errors(), key=lambda each: len(each["loc"]))  # a union's nearest miss
        # pydantic names the branches of a union among the fields.
        path = [str(step)[:60] for step in fault["loc"] if not _is_a_type(str(step))]
        name = ".".join(path)
        if fault["type"] == "extra_forbidden":
            message = f"'{name}' is not supported.{suggestion(name, cls.model_fields)}"
            return Refusal(message, param=name, code="unsupported_parameter")
        if fault["type"] == "missing":
            return Refusal(f"'{name}' is missing.", param=name, code="missing_required_parameter")
        return Refusal(f"'{name}': {fault['msg']}.", param=name, code="invalid_value")


def _is_a_type(step: str) -> bool:
    return step in ("str", "NamedTool") or step.startswith(("list[", "literal["))


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class WritingBody(Body):
    max_tokens: _Count | None = None
    n: Annotated[int, Field(ge=1, le=limits.ANSWERS)] = 1
    stop: Annotated[list[_Stop], Field(max_length=limits.STOPS), BeforeValidator(_listed)] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    seed: int | None = None


class TextBody(WritingBody):
    _IDLE = {"best_of": 1, "logit_bias": {}, "suffix": ""}

    prompt: Annotated[
        list[str | list[int]],
        Field(min_length=1, max_length=limits.ANSWERS),
        BeforeValidator(_prompts),
    ]
    echo: bool = False


class _Name(_Strict):
    name: str


class NamedTool(_Strict):
    type: Literal["function"]
    function: _Name


class _Schema(_Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # an answer is always held to it
    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")


class _Format(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class ChatBody(WritingBody):
    _IDLE = {"logprobs": False, "top_logprobs": 0, "logit_bias": {}, "modalities": ["text"]}

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    tools: Annotated[list[dict[str, Any]], Field(max_length=limits.TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    response_format: _Format = _Format(type="text")

    def answer_schema(self) -> dict[str, Any] | None:
        wanted = self.response_format
        if wanted.type != "json_schema":
            return {"type": "object"} if wanted.type == "json_object" else None
        if not wanted.json_schema:
            name = "response_format.json_schema"
            raise Refusal(f"'{name}' is missing.", param=name, code="missing_required_parameter")
        return wanted.json_schema.definition


class EmbeddingBody(Body):
    input: Annotated[
        list[str], Field(min_length=1, max_length=limits.ROWS), BeforeValidator(_listed)
    ]
    encoding_format: Literal["float", "base64"] = "float"


class PredictBody(Body):
    rows: Annotated[list[dict[str, Any]], Field(min_length=1, max_length=limits.ROWS)]
    max_new_tokens: _Count = 256

    @classmethod
    def _fields_in(cls, value: Any) -> dict[str, Any]:
        """The rows may also come bare, as may a single one."""
        if isinstance(value, dict):
            return value if "rows" in value else {"rows": [value]}
        return {"rows": value}
