"""Structured output: one tool and one check, the same on every adapter."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel, PydanticUserError, ValidationError

from code_agent._system.loading import loading
from code_agent.errors import ConfigError, TaskError
from code_agent.permissions.calls import OUTPUT
from code_agent.tools.tool import Tool, ToolContext, ToolOutput

MAX_MENDS = 3
"""How often the model is asked to mend or supply its answer."""


_ABSENT: Any = object()
_COMBINERS = {"oneOf", "anyOf", "allOf", "$ref"}


class Shape:
    """A checked `output_schema`. Making one may import a library, so it blocks."""

    def __init__(self, given: type[BaseModel] | Mapping[str, Any]) -> None:
        self.check: Callable[[Any], Any]
        """Gives the output for JSON data, or raises ValueError that tells the model what to mend."""
        schema, self.check = _from_model(given) if isinstance(given, type) else _from_schema(dict(given))
        # A tool's arguments must be a plain object, so anything else travels as its one field.
        self.wrapped = schema.get("type") != "object" or not _COMBINERS.isdisjoint(schema)
        if self.wrapped:
            schema = _wrapped(schema)
        self.schema = {"properties": {}, **schema}


class Output:
    """One task's answer. The latest counts, whether it came through the tool or as the last message."""

    def __init__(self, shape: Shape, stop: Callable[[TaskError], None]) -> None:
        self._shape, self._stop = shape, stop
        self._value, self._faults = _ABSENT, 0
        self._problem = "none was given"
        description = (
            "Give your final answer to the user's program. You must call this when the work is done; "
            "the latest call counts."
        )
        self.tool = Tool(OUTPUT, description, shape.schema, self._take, delegable=False)

    @property
    def value(self) -> Any:
        return None if self._value is _ABSENT else self._value

    def forget(self) -> None:
        """A new prompt needs a new answer."""
        self._value, self._faults, self._problem = _ABSENT, 0, "none was given"

    def request(self, last_message: str) -> str | None:
        """At the end of a turn, why there is no valid answer, if so. Raises TaskError after too many."""
        fenced = re.fullmatch(r"```\w*\s(.*)```", last_message.strip(), re.DOTALL)
        try:
            data = json.loads(fenced[1] if fenced else last_message)
        except (ValueError, RecursionError):
            pass
        else:
            if self._value is _ABSENT or isinstance(data, dict | list):
                self._accept(data)
            if self._value is _ABSENT and self._shape.wrapped and isinstance(data, dict) and "value" in data:
                self._accept(data["value"])  # as the tool's schema has it
        if self._value is not _ABSENT:
            return None
        if error := self._count():
            raise error
        return self._problem or "it is not valid"

    async def _take(self, arguments: Mapping[str, Any], _: ToolContext) -> ToolOutput:
        if self._accept(arguments.get("value") if self._shape.wrapped else dict(arguments)):
            return ToolOutput("The answer is recorded.")
        if error := self._count():
            self._stop(error)
        return ToolOutput(f"The answer is not valid: {self._problem}. Mend it and call again.", is_error=True)

    def _accept(self, data: Any) -> bool:
        try:
            self._value = self._shape.check(data)
        except ValueError as error:
            self._value, self._problem = _ABSENT, str(error)[:4000]
        except Exception as error:  # the caller's validator may trip over what the model gave
            self._value, self._problem = _ABSENT, f"{type(error).__name__}: {error}"[:4000]
        return self._value is not _ABSENT

    def _count(self) -> TaskError | None:
        self._faults += 1
        if self._faults <= MAX_MENDS:
            return None
        return TaskError(
            "invalid_output",
            f"The model gave no answer that fits output_schema in {self._faults} tries: {self._problem}. "
            "Simplify the schema, or use a stronger model.",
        )


def _from_model(model: type[BaseModel]) -> tuple[dict[str, Any], Callable[[Any], Any]]:
    def check(data: Any) -> Any:
        try:
            return model.model_validate_json(json.dumps(data))  # as JSON, so that strict models take dates
        except ValidationError as error:
            raise ValueError("; ".join(_at(e["loc"], e["msg"]) for e in error.errors()[:10])) from error

    try:
        return model.model_json_schema(), check
    except PydanticUserError as error:
        raise ConfigError(
            f"The output_schema {model.__name__} has no JSON Schema: {error.message}"
        ) from error


def _from_schema(schema: dict[str, Any]) -> tuple[dict[str, Any], Callable[[Any], Any]]:
    with loading("jsonschema"):
        from jsonschema import SchemaError, validators
        from referencing import Registry
        from referencing.exceptions import Unresolvable
        from referencing.jsonschema import DRAFT202012

    kind = validators.validator_for(schema)
    try:
        kind.check_schema(schema)
        text = json.dumps(schema)
    except (SchemaError, TypeError) as error:
        problem = _at(error.absolute_path, error.message) if isinstance(error, SchemaError) else error
        raise ConfigError(f"The output_schema is not a valid JSON Schema: {problem}.") from error
    if remote := re.search(r'"\$ref": "([^#"][^"]*)"', text):
        raise ConfigError(
            f"The output_schema refers to {remote[1]}, which no model can see; put it in $defs."
        )
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
    for pointer in re.findall(r'"\$ref": ("#/[^"]*")', text):
        try:
            resolver.lookup(json.loads(pointer))
        except (Unresolvable, ValueError):
            raise ConfigError(f"The output_schema refers to {pointer}, which is not in it.") from None
    validator = kind(schema, registry=Registry())

    def check(data: Any) -> Any:
        if faults := [_at(each.absolute_path, each.message) for each in validator.iter_errors(data)]:
            raise ValueError("; ".join(faults[:10]))
        return data

    return {key: value for key, value in schema.items() if key not in ("$schema", "$id")}, check


def _wrapped(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema as the field `value`. Definitions stay at the root, where model servers look for them."""
    reference = r'"\$ref": "#(?!/(?:\$defs|definitions)/)(?=[/"])'
    value = json.loads(re.sub(reference, '"$ref": "#/properties/value', json.dumps(schema)))
    definitions = {key: value.pop(key) for key in ("$defs", "definitions") if key in value}
    return {"type": "object", "properties": {"value": value}, "required": ["value"], **definitions}


def _at(location: Any, message: str) -> str:
    return f"{'.'.join(map(str, location))}: {message}" if location else message
