"""Makes a server's input schema one that every vendor accepts: one refusal would fail the whole request."""

from typing import Any

Schema = dict[str, Any]

_UNIONS = ("anyOf", "oneOf")
_NOT_AT_THE_TOP = {"allOf", *_UNIONS, "$ref", "$schema", "$id", "enum", "const", "not"}
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_INSIDE = ("items", "prefixItems", "additionalProperties", "allOf", *_UNIONS)
_MAX_PARTS = 200  # references may form a cycle


def acceptable(schema: Schema) -> Schema:
    """An object with `properties`. It may be looser than the original, which the server still enforces."""
    schema = _modern(schema)
    properties, required = _fields(schema, schema, [_MAX_PARTS])
    top = {key: value for key, value in schema.items() if key not in _NOT_AT_THE_TOP and key != "required"}
    if len(properties) > len(_mapping(schema.get("properties"))):
        top.pop("additionalProperties", None)
    return {**top, "type": "object", "properties": properties, **({"required": required} if required else {})}


def _fields(schema: Any, root: Schema, budget: list[int]) -> tuple[Schema, list[str]]:
    """The properties and required names of a schema and of those that it is made of."""
    budget[0] -= 1
    if not isinstance(schema, dict) or budget[0] < 0:
        return {}, []
    properties = dict(_mapping(schema.get("properties")))
    required = [name for name in _list(schema.get("required")) if isinstance(name, str)]
    for part in [*_referred(schema, root), *_list(schema.get("allOf"))]:
        more, needed = _fields(part, root, budget)
        properties, required = more | properties, required + needed
    for key in _UNIONS:
        branches = [_fields(part, root, budget) for part in _list(schema.get(key))]
        choices: dict[str, list[Any]] = {}
        for more, needed in branches:
            required += [name for name in needed if all(name in other for _, other in branches)]
            for name, each in more.items():
                if each not in choices.setdefault(name, []):
                    choices[name].append(each)
        merged = {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in choices.items()}
        properties = merged | properties
    return properties, list(dict.fromkeys(required))


def _referred(schema: Schema, root: Schema) -> list[Any]:
    reference = schema.get("$ref")
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return []
    target: Any = root
    for key in reference[2:].split("/"):
        target = _mapping(target).get(key.replace("~1", "/").replace("~0", "~"))
    return [target]


def _modern(schema: Any) -> Any:
    """A copy in the 2020-12 dialect, which Anthropic insists on, with the `items` that OpenAI insists on."""
    if isinstance(schema, list):
        return [_modern(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
    if "array" in (kinds := schema.get("type"), *_list(kinds)):
        schema.setdefault("items", {})
    if not isinstance(schema.get("required", []), list):
        del schema["required"]
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)
    for key, value in schema.items():
        if key in _BY_NAME:
            schema[key] = {name: _modern(each) for name, each in _mapping(value).items()}
        elif key in _INSIDE:
            schema[key] = _modern(value)
    return schema


def _mapping(value: Any) -> Schema:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
