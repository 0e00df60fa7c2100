"""Config files and batch files: each is taken, or refused with a ConfigError."""

import asyncio
import json
import re

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from code_agent import ConfigError, UnsupportedError, create_agent
from code_agent.batch.lines import checked_lines
from code_agent.options.file import read_config

from .damage import DEEP, SWAPS, assert_linear, fuzz, spliced, splices, swapped

OPTIONS = {
    "model": "ollama/x",
    "max_turns": 3,
    "timeout": 1.5,
    "env": {"A": "b"},
    "tools": {"deny": ["Read(.env)"]},
    "additional_directories": ["."],
    "output_schema": {"type": "object"},
    "mcp": {"servers": [{"id": "s", "command": "x", "args": ["y"]}]},
    "vendor": {"native": {"context_window": 9000}},
}
CONFIG = {"adapter": "native", **OPTIONS}
SAMPLES = {
    ".json": json.dumps(CONFIG),
    ".yaml": yaml.dump(CONFIG),
    ".toml": 'adapter = "native"\nmodel = "ollama/x"\n[env]\nA = "b"\n[tools]\ndeny = ["Bash"]\n',
}
PIECES = [bytes([each]) for each in b"\n\r\t\0\xff\"'\\[]{}:,=#?|-"]
PIECES += [b"", b" &a ", b" *a ", b"<<: ", b" 2024-13-01 ", b"\\ud800", b"\\UFFFFFFFF", b"\xef\xbb\xbf"]
PIECES += [b" !!%s " % tag for tag in (b"int", b"bool", b"map", b"set", b"timestamp", b"binary", b"float")]


def load(path, content):
    path.write_bytes(content)
    try:
        create_agent(path)
    except (ConfigError, UnsupportedError) as error:
        assert path.name in str(error)


@fuzz(150)
@given(st.sampled_from(list(SAMPLES)), splices(*PIECES))
@example(".json", [(2, 0, b"\\ud800")])
def test_a_damaged_config_is_taken_or_refused_by_name(tmp_path, suffix, edits):
    load(tmp_path / f"agent{suffix}", spliced(SAMPLES[suffix].encode(), edits))


@fuzz(100)
@given(SWAPS)
def test_junk_in_a_config_is_taken_or_refused_by_name(tmp_path, swaps):
    load(tmp_path / "agent.json", json.dumps(swapped(CONFIG, swaps)).encode())


def aliases(levels, form):
    return "a0: &a0 {x: 1}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {form.format(', '.join([f'*a{n}'] * 9))}\n" for n in range(levels)
    )


@pytest.mark.parametrize(
    "content",
    [
        *("a: !!bool x", "a: !!int ''", "a: !!timestamp x", "a: !!map [x]", "a: !!set x", 'a: "\\UFFFFFFFF"'),
        *("a: &a [*a]", aliases(12, "[{}]"), aliases(12, "{{<<: [{}]}}"), DEEP),
    ],
    ids=lambda content: content[-20:],
)
def test_yaml_that_has_no_value_or_no_end_is_refused(tmp_path, content):
    (path := tmp_path / "agent.yaml").write_text(content)
    with pytest.raises(ConfigError, match="not valid YAML"):
        read_config(path)


@pytest.mark.parametrize(("suffix", "form"), [(".yaml", "k{}: 1\n"), (".toml", "[k{}]\n")])
def test_time_grows_with_a_config(tmp_path, suffix, form):
    def work(n):
        (path := tmp_path / f"agent{suffix}").write_text("".join(map(form.format, range(n))))
        assert len(read_config(path)) == n

    assert_linear(work, 800)


TASK = {"id": "a", "prompt": "Go", **OPTIONS}
LINES = st.builds(swapped, st.just(TASK), SWAPS).map(lambda task: json.dumps(task).encode())
LINES |= st.builds(spliced, st.just(json.dumps(TASK).encode()), splices(*PIECES))


@fuzz(100)
@given(LINES)
@example(DEEP.encode())
def test_a_damaged_batch_line_is_taken_or_refused_by_number(tmp_path, line):
    (path := tmp_path / "tasks.jsonl").write_bytes(b'"First"\n' + line + b'\n"Last"\n')
    agent = create_agent({"adapter": "native", "model": "ollama/x"})
    try:
        lines = asyncio.run(checked_lines(agent, path, [{"repo_path": tmp_path}]))
    except ConfigError as error:
        assert re.search(r"[Ll]ines? [2-5]", str(error)) and not re.search(r"  lines? 1", str(error))
    else:
        assert (len(lines), lines[0].prompt, lines[-1].prompt) == (3, "First", "Last")


@pytest.mark.parametrize(
    ("suffix", "content", "cause"),
    [
        (".json", '{\n  "model": "x",\n}', "Remove the comma"),
        (".json", '{\n  // mine\n  "model": "x"\n}', "comments"),
        (".json", '{"model": \u201cx\u201d}', "curly quotes"),
        (".json", "\n", "is empty"),
        (".json", '{"base_url": "http://a" "model": "x"}', r"char 24\)\.$"),
        (".toml", 'model = "x"\rmax_turns = 1\r', "end in CR"),
        (".toml", 'model =\xa0"x"\r\n', "no-break space"),
        (".yaml", "```yaml\nmodel: x\n```", "Remove the ```"),
    ],
)
def test_a_slip_in_a_config_is_named(tmp_path, suffix, content, cause):
    (path := tmp_path / f"agent{suffix}").write_bytes(content.encode())
    with pytest.raises(ConfigError, match=cause):
        read_config(path)


@pytest.mark.parametrize(
    ("content", "cause"), [('[\n  {"prompt": "Go"}\n]', "one JSON array"), ('{"prompt": "Go",}', "the comma")]
)
async def test_a_slip_in_a_batch_is_named(tmp_path, content, cause):
    (path := tmp_path / "tasks.jsonl").write_text(content)
    with pytest.raises(ConfigError, match=cause):
        await checked_lines(create_agent({"adapter": "native", "model": "ollama/x"}), path, [])
