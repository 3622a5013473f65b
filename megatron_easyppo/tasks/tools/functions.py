"""A Python function as a tool. Its signature gives the schema, and checks the arguments of each call."""

import inspect
import json
from collections.abc import Callable, Collection
from functools import cache
from typing import Annotated, Any, NotRequired, TypedDict, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from megatron_easyppo.data.conversation import Observation, Problem
from megatron_easyppo.data.lookup import value_of
from megatron_easyppo.data.values import parsed
from megatron_easyppo.errors import UserError

# A function raises these for arguments that it cannot use. Any other error is the tool's own failure.
_BAD_ARGUMENT_ERRORS = (ValueError, ArithmeticError)


class _WithoutTitles(GenerateJsonSchema):
    """Generates JSON schemas without titles, which only repeat parameter names and cost tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class FunctionTool:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.name = name
        self.is_async = inspect.iscoroutinefunction(function)
        self._function = function
        self._arguments_without = cache(self._describe_arguments)
        try:
            parameters = inspect.signature(function).parameters.values()
            self._types = get_type_hints(function, include_extras=True)
            if positional := [each.name for each in parameters if each.kind is each.POSITIONAL_ONLY]:
                raise TypeError(f"{positional[0]} cannot be given by name")
            named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
            self._parameters = {each.name: each for each in named}
            self.schema(Problem(""))
        except Exception as error:
            raise UserError(f"its signature gives no JSON schema: {str(error).partition(chr(10))[0]}") from None

    def schema(self, problem: Problem) -> dict[str, Any]:
        _, parameters = self._arguments_without(frozenset(self._given_by(problem)))
        function = {"name": self.name, "description": inspect.getdoc(self._function) or "", "parameters": parameters}
        return {"type": "function", "function": function}

    def call(self, problem: Problem, arguments: dict[str, Any]) -> Observation:
        try:
            return _as_observation(self._function(**self._checked(problem, arguments)))
        except _BAD_ARGUMENT_ERRORS as error:
            return error_for_the_model(error)

    async def call_async(self, problem: Problem, arguments: dict[str, Any]) -> Observation:
        try:
            return _as_observation(await self._function(**self._checked(problem, arguments)))
        except _BAD_ARGUMENT_ERRORS as error:
            return error_for_the_model(error)

    def _checked(self, problem: Problem, arguments: dict[str, Any]) -> dict[str, Any]:
        given = self._given_by(problem)
        adapter, _ = self._arguments_without(frozenset(given))
        try:
            return adapter.validate_python(arguments) | given
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            raise ValueError(f"wrong arguments for {self.name}. {'; '.join(faults)}") from None

    def _given_by(self, problem: Problem) -> dict[str, Any]:
        """The arguments that the row supplies. The model neither sees nor sets them."""
        own = parsed(tools_kwargs(problem).get(self.name))
        parts = [parsed(own.get(part)) for part in ("create_kwargs", "execute_kwargs")] if isinstance(own, dict) else []
        given = {name: value for part in parts if isinstance(part, dict) for name, value in part.items()}
        given |= {name: problem for name, kind in self._types.items() if kind is Problem}
        return {name: value for name, value in given.items() if name in self._parameters}

    def _describe_arguments(self, hidden: Collection[str]) -> tuple[TypeAdapter[Any], dict[str, Any]]:
        fields = {}
        for name, parameter in self._parameters.items():
            if name not in hidden:
                fields[name] = _field_of(parameter, self._types.get(name, Any))
        strictness = with_config(ConfigDict(extra="forbid", coerce_numbers_to_str=True))
        adapter: TypeAdapter[Any] = TypeAdapter(strictness(TypedDict("Arguments", fields)))  # type: ignore[operator]
        schema = adapter.json_schema(schema_generator=_WithoutTitles)
        return adapter, {key: value for key, value in schema.items() if key not in ("title", "additionalProperties")}


def _field_of(parameter: inspect.Parameter, kind: Any) -> Any:
    if isinstance(parameter.default, FieldInfo):  # validation then supplies the real default
        return Annotated[kind, parameter.default]
    return kind if parameter.default is parameter.empty else NotRequired[kind]


def tools_kwargs(problem: Problem) -> dict[str, Any]:
    """A verl row's `tools_kwargs`, by tool. The nulls that Parquet adds for other rows' tools are left out."""
    by_tool = parsed(value_of(problem.extra_info, "tools_kwargs")) if isinstance(problem.extra_info, dict) else None
    return {name: own for name, own in by_tool.items() if own is not None} if isinstance(by_tool, dict) else {}


def error_for_the_model(reason: object) -> Observation:
    return Observation(f"Error: {reason}", "tool")


def _as_observation(result: Any) -> Observation:
    if isinstance(result, Observation):
        return result
    return Observation(result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str))
