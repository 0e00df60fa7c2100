import functools
import gc
import threading
import weakref
from datetime import date
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from code_agent.errors import ConfigError
from code_agent.images import Image
from code_agent.tools.functions import as_tool, tool
from code_agent.tools.tool import ToolContext, ToolOutput


class Point(BaseModel):
    x: int


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    city: Where.",
        "Parameters\n----------\ncity : str\n    Where.",
        ":param city: Where.",
    ],
)
def test_the_schema_comes_from_hints_and_the_docstring(section):
    def weather(city: "str", context: "ToolContext", days: Annotated[int, Field(ge=1)] = 3) -> "Unknown": ...  # noqa: F821

    weather.__doc__ = f"Forecast.\n\n{section}\n"
    made = as_tool(weather)
    assert (made.name, made.description, made.read_only) == ("weather", "Forecast.", False)
    assert made.schema == {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where."},
            "days": {"type": "integer", "minimum": 1, "default": 3},
        },
        "required": ["city"],
        "additionalProperties": False,
    }
    assert as_tool(made) is made


async def test_decorated_functions_stay_callable(call):
    @tool
    def add(a: int, b: int = 1):
        return a + b

    @tool(name="twice", description="Doubles.", read_only=True)
    async def double(a: int):
        return 2 * a

    assert (add(1), await double(2)) == (2, 4)
    made = as_tool(double)
    assert (made.name, made.description, made.read_only) == ("twice", "Doubles.", True)
    assert [(await call(each, a=5)).text for each in (as_tool(add), made)] == ["6", "10"]
    assert (as_tool(tool(add, name="plus")).name, as_tool(add).name) == ("plus", "add")


async def test_arguments_are_converted_and_the_context_is_passed(call, context):
    seen, shared = [], []

    def plot(
        point: Point, /, schema: date, _c: ToolContext | None = None, log=shared, n: int = Field(7, gt=0)
    ):
        seen.extend(
            [point, schema, _c, log is shared, n, threading.current_thread() is threading.main_thread()]
        )

    assert (await call(as_tool(plot), point={"x": "1"}, schema="2026-01-02")).text == "Done."
    assert seen == [Point(x=1), date(2026, 1, 2), context, True, 7, False]


async def test_bad_arguments_are_explained_and_exceptions_pass(call):
    def plot(points: list[Point], title: str):
        raise KeyError(title)

    output = await call(as_tool(plot), points=[{"x": "one"}], titel="a")
    assert output.is_error
    for said in ("points.0.x: Input should be a valid integer", "title: Field required", "titel: Extra"):
        assert said in output.text
    with pytest.raises(KeyError):
        await call(as_tool(plot), points=[], title="a")


async def test_methods_partials_and_callable_objects(call):
    class Counter:
        def __init__(self, start):
            self.start = start

        @tool(read_only=True)
        def plus(self, n: int):
            return self.start + n

        async def __call__(self, point: "Point"):
            return point.x

    def query(text: str, user: threading.Event):
        return f"{user}: {text}"

    assert [(await call(as_tool(Counter(start).plus), n=1)).text for start in (1, 5)] == ["2", "6"]
    assert (await call(as_tool(tool(Counter(0), name="x")), point={"x": 3})).text == "3"
    bound = as_tool(functools.partial(query, user="ann"))
    assert (await call(bound, text="hi")).text == "ann: hi"
    assert (await call(bound, text="hi", user="root")).is_error


async def test_results(call, png):
    image, full = Image(png), ToolOutput("a", title="T", metadata={"k": 1})
    for value, expected in [
        ("text", ToolOutput("text")),
        (Point(x=1), ToolOutput('{"x":1}')),
        ({"é": [Point(x=1), date(2026, 1, 2)]}, ToolOutput('{"é":[{"x":1},"2026-01-02"]}')),
        (["a", "b"], ToolOutput('["a","b"]')),
        (image, ToolOutput(images=[image])),
        (["a", image, "b"], ToolOutput("a\nb", images=[image])),
        (full, full),
    ]:
        assert await call(as_tool(tool(functools.partial(lambda v: v, v=value), name="f"))) == expected


def test_unusable_functions():
    def starred(*words): ...
    def opaque(event: threading.Event): ...
    def unresolved(thing: "Unknown"): ...  # noqa: F821
    def generator():
        yield

    for function, said in [
        (starred, r"takes \*words"),
        (opaque, "opaque in JSON Schema.*Event"),
        (unresolved, "Unknown"),
        (generator, "is a generator"),
        (lambda: 1, "name="),
        (tool(opaque, name="a.b"), 'named "a.b"'),
        ("Read", "type str cannot be a tool; pass a function"),
        (Point, "pass a function"),
    ]:
        with pytest.raises(ConfigError, match=said):
            as_tool(function)
    with pytest.raises(ConfigError, match="name="):
        tool("name")


def test_a_function_is_inspected_once_and_not_kept_alive():
    def function(a: int): ...

    assert as_tool(function).schema is as_tool(function).schema
    reference = weakref.ref(function)
    del function
    gc.collect()
    assert reference() is None
