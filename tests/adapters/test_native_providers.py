"""Which server the native loop talks to, and what it may send there."""

import pytest

from code_agent.errors import ConfigError
from code_agent.options import parse_options
from code_agent_native import NativeAgent
from code_agent_native.providers import OPENAI_URL, route

LOCAL = "http://127.0.0.1:8000/v1"


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


def credentials(**options):
    return NativeAgent().credentials(parse_options(options))


@pytest.mark.parametrize(
    ("model", "base_url", "expected"),
    [
        (None, None, ("responses", "gpt-5.5", OPENAI_URL)),
        (None, LOCAL, ("responses", "gpt-5.5", LOCAL)),
        ("o3", None, ("responses", "o3", OPENAI_URL)),
        ("openai/my-tune", None, ("responses", "my-tune", OPENAI_URL)),
        ("olmo-2", LOCAL + "/", ("chat", "olmo-2", LOCAL)),
        ("Qwen/Qwen3-32B", LOCAL, ("chat", "Qwen/Qwen3-32B", LOCAL)),
        ("openai-compat/openai/gpt-oss-20b", LOCAL, ("chat", "openai/gpt-oss-20b", LOCAL)),
    ],
)
def test_a_name_chooses_the_wire(model, base_url, expected):
    found = route(model, base_url)
    assert (found.provider.wire, found.model, found.base_url) == expected


@pytest.mark.parametrize("model", ["qwen3", "openai-compat/qwen3", "openai/"])
def test_a_name_without_a_server_lists_the_forms(model):
    with pytest.raises(ConfigError, match=r"openai/NAME.*base_url.*openai-compat/NAME"):
        credentials(model=model, api_key="sk-given")


@pytest.mark.parametrize("base_url", [None, OPENAI_URL + "/"])
def test_openai_needs_a_key(base_url):
    with pytest.raises(ConfigError, match="Set OPENAI_API_KEY"):
        credentials(base_url=base_url)


def test_the_environments_key_goes_only_where_the_environment_points(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-environment")
    assert credentials().api_key == "sk-environment"
    assert credentials(base_url=LOCAL).api_key is None
    assert credentials(base_url=OPENAI_URL + ".example.invalid").api_key is None
    assert credentials(base_url=LOCAL, api_key="sk-given").api_key == "sk-given"
    monkeypatch.setenv("OPENAI_BASE_URL", LOCAL + "/")
    assert credentials(base_url=LOCAL, model="qwen3").api_key == "sk-environment"


@pytest.mark.parametrize(
    ("name", "value"), [("OPENAI_API_KEY", "sk-a\nb"), ("OPENAI_BASE_URL", "localhost:8000")]
)
def test_a_malformed_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=f"{name} must"):
        credentials()


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"modle": "o3"}, 'did you mean "model"'),
        ({"model": 3}, "name of a model"),
        ({"hooks": []}, "must look like"),
    ],
)
def test_a_bad_vendor_section_is_explained(section, message):
    with pytest.raises(ConfigError, match=message):
        NativeAgent().overrides(section)
