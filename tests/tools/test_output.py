"""Schemas that are not one plain object, given to the agent."""

import enum
import json

import pytest
from pydantic import BaseModel, RootModel, field_validator

from code_agent import ConfigError, create_agent
from code_agent.permissions.calls import OUTPUT
from code_agent.testing import call, say
from code_agent.tools.output import Shape


class Colour(enum.Enum):
    RED = "red"


class Node(BaseModel):
    colour: Colour
    children: list["Node"] = []


TREE = {"colour": "red", "children": [{"colour": "red"}]}
NESTED_LISTS = {"type": "array", "items": {"$ref": "#"}}


@pytest.fixture
async def answer(scripted_model, tmp_path):
    async def answer(schema, *replies):
        scripted_model.script(*replies)
        async with create_agent("native", output_schema=schema, permission_mode="permissive") as agent:
            return await agent.prompt("Go.", repo_path=tmp_path)

    return answer


@pytest.mark.parametrize(
    ("schema", "data"),
    [(Node, TREE), (RootModel[list[Node]], [TREE]), (RootModel[Colour], "red"), (NESTED_LISTS, [[], [[]]])],
)
async def test_the_model_gets_a_schema_that_its_answer_fits(answer, schema, data):
    from jsonschema import validate

    shown = Shape(schema).schema
    validate({"value": data}, shown)
    assert "$defs" not in shown["properties"]["value"]
    # It then repeats the call's arguments as its last message.
    result = await answer(schema, call(OUTPUT, value=data), say(json.dumps({"value": data})))
    assert result.output == (data if schema is NESTED_LISTS else schema.model_validate(data))


async def test_a_validator_that_trips_counts_as_a_wrong_answer(answer):
    class Picky(BaseModel):
        name: str

        @field_validator("name")
        @classmethod
        def known(cls, name):
            return {"a": "A"}[name]

    assert (await answer(Picky, say('{"name": "b"}'), say('{"name": "a"}'))).output.name == "A"


async def test_a_reference_to_nothing_raises(answer):
    with pytest.raises(ConfigError, match=r"#/\$defs/gone"):
        await answer({"type": "object", "properties": {"a": {"$ref": "#/$defs/gone"}}}, say("Hm."))
