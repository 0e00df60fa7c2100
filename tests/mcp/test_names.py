import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from code_agent.errors import ConfigError
from code_agent.tools.builtin import ALL
from code_agent.tools.names import hashed_name, wire_names
from code_agent.tools.tool import Tool


def wires(*names):
    return {tool.name: wire for wire, tool in wire_names(Tool(name, "", {}, None) for name in names).items()}


def test_ordinary_names_stay_readable():
    assert list(wire_names(ALL)) == [tool.name for tool in ALL]
    assert wires("add", "git-hub.get-issue") == {"add": "add", "git-hub.get-issue": "git-hub__get-issue"}


@pytest.mark.parametrize(
    "name", ["exec", "Task", "apply_patch", "mcp__x", "mcp.x", "_own", "9.x", "s.é", "s." + "x" * 45]
)
def test_a_name_that_a_vendor_refuses_or_owns_is_hashed(name):
    assert wires(name) == {name: hashed_name(name)}


def test_a_long_name_keeps_its_server_and_its_end():
    assert re.fullmatch(r"github__\w+_list_issues_\w{8}", hashed_name("github." + "x" * 60 + "_list_issues"))


def test_in_a_clash_the_name_that_needs_no_change_stays():
    assert wires("a.b", "a__b") == {"a.b": hashed_name("a.b"), "a__b": "a__b"}
    assert wires("s.a-b", "s.a_b") == {name: hashed_name(name) for name in ("s.a-b", "s.a_b")}
    assert len(set(wires("exec", hashed_name("exec")).values())) == 2


def test_two_tools_of_one_name_are_refused():
    with pytest.raises(ConfigError, match='Two tools are called "add"'):
        wires("add", "add")


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.text("ab._-é9", max_size=5) | st.text(max_size=80) | st.just("mcp"), unique=True))
def test_any_names_become_valid_and_distinct_in_any_order(names):
    found = wires(*names)
    assert found == wires(*reversed(names))
    assert len({wire.replace("-", "_") for wire in found.values()}) == len(names)
    assert all(re.fullmatch(r"(?!mcp__)[A-Za-z][A-Za-z0-9_-]{0,46}", wire) for wire in found.values())
