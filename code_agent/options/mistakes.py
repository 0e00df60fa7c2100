"""Explains in our own words why pydantic refused some options."""

from collections.abc import Iterator
from typing import Any, get_args

from pydantic import ValidationError
from pydantic.alias_generators import to_camel

from code_agent.errors import ConfigError, Setting, unknown
from code_agent.options.mcp import Server
from code_agent.options.section import Section


def explain(error: ValidationError, options: type[Section]) -> ConfigError:
    nested = {name: kind for name, it in options.model_fields.items() for kind in _sections_in(it.annotation)}
    nested["servers"] = Server
    snake = {to_camel(name): name for section in (options, *nested.values()) for name in section.model_fields}
    by_name = {section.__name__: section for section in nested.values()}
    branches, problems = {"str", *by_name}, error.errors()
    problem = next((each for each in problems if each["type"] == "extra_forbidden"), problems[0])
    # A location also names the member of a union that was tried.
    *parents, last = (snake.get(str(part), str(part)) for part in problem["loc"])
    parents = [part for part in parents if part not in branches]
    if problem["type"] == "extra_forbidden":
        section = Server if parents[:2] == ["mcp", "servers"] else nested.get("".join(parents[:1]), options)
        if last in section.model_fields:
            return ConfigError(f'The option "{last}" is given twice, also as "{to_camel(last)}"; keep one.')
        return unknown("option", last, section.model_fields, ".".join(parents))
    name = ".".join(parents if last in branches else [*parents, last])
    if problem["type"] == "literal_error":
        return unknown(Setting(name), str(problem["input"]), problem["ctx"]["expected"].split("'")[1::2])
    if problem["type"] == "model_type" and (kind := by_name.get(problem["ctx"]["class_name"])):
        return ConfigError(
            f"The option {name} must be a mapping with keys among {', '.join(kind.model_fields)}."
        )
    return ConfigError(f"The option {name} is not valid: {problem['msg'].removeprefix('Value error, ')}.")


def _sections_in(annotation: Any) -> Iterator[type[Section]]:
    if arguments := get_args(annotation):
        for each in arguments:
            yield from _sections_in(each)
    elif isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
