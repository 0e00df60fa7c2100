"""Makes tools of Python functions."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated, Any, TypeVar, get_type_hints, overload
from weakref import WeakKeyDictionary

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from code_agent._system.callbacks import invoke
from code_agent._system.loading import loading
from code_agent.errors import ConfigError
from code_agent.images import Image, check_together
from code_agent.tools.tool import Tool, ToolContext, ToolOutput

Function = TypeVar("Function", bound=Callable[..., Any])

MAX_RESULT = 10_000_000
"""Characters in what a function returns."""

_MARK = "__code_agent_tool__"


@dataclass(frozen=True, slots=True)
class _Mark:
    name: str | None = None
    description: str | None = None
    read_only: bool = False


@overload
def tool(
    function: Function, /, *, name: str | None = None, description: str | None = None, read_only: bool = False
) -> Function: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, read_only: bool = False
) -> Callable[[Function], Function]: ...
def tool(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    read_only: bool = False,
) -> Any:
    """Mark a function or method as a tool. It stays callable as before.

    `name` and `description` replace the function's own. A `read_only` tool runs unasked in strict mode.
    """
    if function is None:
        return functools.partial(tool, name=name, description=description, read_only=read_only)
    if not callable(function):
        raise ConfigError(f"@tool takes a function, not {function!r}; to name a tool, write @tool(name=...).")

    async def awaiting(*arguments: Any, **keywords: Any) -> Any:
        return await function(*arguments, **keywords)

    def calling(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    # The mark goes on a wrapper: a bound method takes none, and one function may serve under two names.
    marked = functools.update_wrapper(
        awaiting if inspect.iscoroutinefunction(function) else calling, function
    )
    setattr(marked, _MARK, _Mark(name, description, read_only))
    return marked


def require_function(given: object) -> None:
    """Raises ConfigError for what is neither a function nor a Tool."""
    if inspect.isclass(given):
        raise ConfigError(f"The class {given.__name__} cannot be a tool; pass a function.")
    if not (callable(given) or isinstance(given, Tool)):
        raise ConfigError(
            f"An object of type {type(given).__name__} cannot be a tool; pass a function, without another "
            "library's decorator."
        )


def as_tool(function: Tool | Callable[..., Any]) -> Tool:
    """The tool for a function, marked or not. The first time may import a parser, so it blocks."""
    if isinstance(function, Tool):
        return function
    require_function(function)
    mark: _Mark = getattr(function, _MARK, _Mark())
    name = mark.name or getattr(_source(function), "__name__", "")
    if not re.fullmatch(r"[\w-]+", name):
        raise ConfigError(
            f'No tool can be named "{name}"; use letters, digits, _ and -, as in tool(function, name=...).'
        )
    shape = _shape(function, name)

    async def run(input: Mapping[str, Any], context: ToolContext) -> ToolOutput:
        try:
            values = shape.arguments.check(input) | dict.fromkeys(shape.contexts, context)
        except ValueError as error:
            return ToolOutput(str(error), is_error=True)
        positional = [values.pop(each.name, each.default) for each in shape.positional]
        return _bounded(_output(await invoke(functools.partial(function, *positional, **values))))

    return Tool(name, mark.description or shape.description or name, shape.schema, run, mark.read_only)


class Arguments:
    """Checks a model's arguments against parameters, which are given by the name that the model uses."""

    def __init__(self, tool: str, parameters: Mapping[str, inspect.Parameter]) -> None:
        self._tool = tool
        self._keys = ", ".join(parameters) or "no arguments"
        # Numbered fields, since a parameter may be called `schema`, `json` or `_private`.
        self._parameters = {f"p{number}": each for number, each in enumerate(parameters.values())}
        fields: dict[str, Any] = {
            field: (
                Annotated[each.annotation, Field(alias=key)],
                ... if each.default is each.empty else each.default,
            )
            for key, (field, each) in zip(parameters, self._parameters.items(), strict=True)
        }
        self._model: type[BaseModel] = create_model(tool, __config__=ConfigDict(extra="forbid"), **fields)

    def check(self, input: Mapping[str, Any]) -> dict[str, Any]:
        """The values by parameter name, or a ValueError that tells the model what to mend."""
        try:
            values = self._model.model_validate(input)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:10])
            raise ValueError(
                f"Invalid arguments for {self._tool}: {'; '.join(faults)}. It takes: {self._keys}."
            ) from error
        return {
            each.name: getattr(values, field)
            for field, each in self._parameters.items()
            if field in values.model_fields_set or isinstance(each.default, FieldInfo)
        }

    def schema(self) -> dict[str, Any]:
        schema = self._model.model_json_schema(schema_generator=_PlainSchema)
        del schema["title"]
        return schema


class _PlainSchema(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@dataclass(frozen=True, slots=True)
class _Shape:
    """What a signature and a docstring say. If it held the function, the cache would keep that alive."""

    description: str
    schema: dict[str, Any]
    arguments: Arguments
    contexts: list[str]
    positional: list[inspect.Parameter]


_shapes: WeakKeyDictionary[Any, dict[bool, _Shape]] = WeakKeyDictionary()


def _shape(function: Callable[..., Any], name: str) -> _Shape:
    bound = inspect.ismethod(function)
    plain = getattr(function, "__func__", function)
    known = _shapes.setdefault(plain, {}) if inspect.isfunction(plain) else {}
    if bound not in known:
        try:
            known[bound] = _inspect(function, name)
        except (NameError, AttributeError, SyntaxError) as error:
            raise ConfigError(
                f"Cannot resolve a type hint of the tool {name}: {error}. Put the type at module level."
            ) from error
        except (PydanticUserError, TypeError, ValueError) as error:
            raise ConfigError(
                f"Cannot describe the arguments of the tool {name} in JSON Schema; use JSON types, "
                f"dataclasses or pydantic models. {str(error).partition('. ')[0].strip()}"
            ) from error
    return known[bound]


def _source(function: Any) -> Any:
    """What lies under decorators and `functools.partial`."""
    function = inspect.unwrap(function)
    return _source(function.func) if isinstance(function, functools.partial) else function


def _inspect(function: Callable[..., Any], name: str) -> _Shape:
    source = _source(function)
    if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
        raise ConfigError(f"The tool {name} is a generator; have it return its result.")
    # What a partial has bound is the caller's choice, which the model must not override.
    fixed = (
        getattr(inspect.unwrap(function), "keywords", {}) if source is not inspect.unwrap(function) else {}
    )
    parameters = {
        key: each for key, each in inspect.signature(function).parameters.items() if key not in fixed
    }
    for each in parameters.values():
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            raise ConfigError(f"The tool {name} takes {each}; name each of its parameters instead.")
    # Not the function's own hints: its return type need not be resolvable.
    written = {
        key: Any if each.annotation is each.empty else each.annotation for key, each in parameters.items()
    }
    scope = getattr(source if inspect.isroutine(source) else type(source).__call__, "__globals__", {})
    hints = get_type_hints(SimpleNamespace(__annotations__=written), scope, include_extras=True)
    contexts = [key for key, hint in hints.items() if hint in (ToolContext, ToolContext | None)]
    arguments = Arguments(
        name,
        {key: each.replace(annotation=hints[key]) for key, each in parameters.items() if key not in contexts},
    )
    schema = arguments.schema()
    description, notes = _documentation(inspect.getdoc(source) or "")
    for key, note in notes.items():
        schema["properties"].get(key, {}).setdefault("description", note)
    positional = [each for each in parameters.values() if each.kind is each.POSITIONAL_ONLY]
    return _Shape(description, schema, arguments, contexts, positional)


def _documentation(text: str) -> tuple[str, dict[str, str]]:
    """A docstring's prose, and what it says of each parameter in the Google, NumPy or Sphinx style."""
    if "\n" in text:
        with loading("griffe"):
            import griffe

        for parse in (griffe.parse_google, griffe.parse_numpy, griffe.parse_sphinx):
            sections = parse(griffe.Docstring(text), warnings=False)
            listed = [each for part in sections if part.kind.value == "parameters" for each in part.value]
            if listed:
                prose = "\n\n".join(part.value for part in sections if part.kind.value == "text")
                return prose, {each.name: each.description for each in listed}
    return text, {}


def _bounded(output: ToolOutput) -> ToolOutput:
    """The model must learn that the call took effect, or it would make it again."""
    try:
        check_together(output.images)
        if len(output.text) <= MAX_RESULT:
            return output
        why = (
            f"It has {len(output.text):,} characters, and the limit is {MAX_RESULT:,}; ask for less at a "
            f"time. It starts:\n{output.text[:2000]}"
        )
    except ConfigError as error:
        why = str(error)
    return ToolOutput(f"The tool ran, but its result is too large. {why}", is_error=True)


def _output(value: Any) -> ToolOutput:
    if isinstance(value, ToolOutput):
        return value
    if value is None:
        return ToolOutput("Done.")
    if isinstance(value, Image):
        return ToolOutput(images=[value])
    if isinstance(value, list | tuple) and (images := [each for each in value if isinstance(each, Image)]):
        return ToolOutput(
            "\n".join(_text(each) for each in value if not isinstance(each, Image)), images=images
        )
    return ToolOutput(_text(value))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value, serialize_unknown=True).decode()
