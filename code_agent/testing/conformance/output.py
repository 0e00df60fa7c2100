"""Structured output."""

import pytest
from pydantic import BaseModel

from code_agent import ConfigError
from code_agent.testing import call, say, shell
from code_agent.testing.conformance.rigging import Rig


class Finding(BaseModel):
    line: int


class Review(BaseModel):
    verdict: str
    findings: list[Finding] = []
    note: str | None = None


@pytest.mark.asyncio
class TestOutput:
    """Structured output."""

    async def test_the_latest_valid_answer_is_the_typed_output(self, rig: Rig) -> None:
        result = await rig.run(
            call("StructuredOutput", verdict="A"),
            shell("true"),
            call("StructuredOutput", verdict="B", findings=[{"line": 3}]),
            output_schema=Review,
            tools={"allow": ["Bash"]},
            permission_mode="strict",
        )
        assert result.output == Review(verdict="B", findings=[Finding(line=3)])
        assert "findings" in str(rig.model.ledger[0].body)

    async def test_the_model_is_asked_to_supply_and_to_mend_its_answer(self, rig: Rig) -> None:
        result = await rig.run(
            say("Looks fine to me."),
            call("StructuredOutput", value=["three"]),
            call("StructuredOutput", value=[3]),
            output_schema={
                "type": "array",
                "items": {"$ref": "#/$defs/n"},
                "$defs": {"n": {"type": "integer"}},
            },
        )
        assert result.output == [3]
        assert "is not of type 'integer'" in rig.told

    async def test_json_as_the_last_message_counts(self, rig: Rig) -> None:
        steps = call("StructuredOutput", verdict="A"), say('```json\n{"verdict": "B"}\n```')
        assert (await rig.finish(await rig.start(*steps, output_schema=Review))).output == Review(verdict="B")

    @pytest.mark.parametrize("by_tool", [True, False])
    async def test_a_model_that_never_gets_it_right_fails(self, rig: Rig, by_tool: bool) -> None:
        wrong = [
            call("StructuredOutput", findings=n) if by_tool else say(f'{{"findings": {n}}}') for n in range(9)
        ]
        result = await rig.finish(await rig.start(*wrong, output_schema=Review))
        assert result.error and (result.error.code, result.output) == ("invalid_output", None)
        assert "verdict" in result.error.message
        assert len(rig.model.ledger) == 4

    async def test_a_bad_schema_raises(self, rig: Rig) -> None:
        for schema in ({"type": "objekt"}, {"$ref": "https://example.invalid/schema"}, str):
            with pytest.raises(ConfigError, match="output_schema"):
                await rig.agent.run("Review.", output_schema=schema)  # type: ignore[arg-type]
