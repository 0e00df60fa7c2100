"""Which server the native loop talks to, and what it may send there."""

import asyncio
import gc
import json
import os
import subprocess
import sys
import time

import agents
import genai_prices
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from code_agent import Image, NativeAgent, create_agent
from code_agent.errors import ConfigError, UnsupportedError
from code_agent.options import parse_options
from code_agent.testing import fail, read, say, think, write
from code_agent_native import encoding, failures, providers, register_provider
from code_agent_native.accounts import beside
from code_agent_native.providers import route

LOCAL = "http://127.0.0.1:8000/v1"
OPENAI = "https://api.openai.com/v1"
PNG = b"\x89PNG\r\n\x1a\n"
NAMES = {
    "OPENAI_API_KEY": "gpt-5.5",
    "ANTHROPIC_API_KEY": "claude-sonnet-5-6",
    "GEMINI_API_KEY": "gemini-3.8-flash",
    "DEEPSEEK_API_KEY": "deepseek-v4-pro",
    "GROQ_API_KEY": "groq/openai/gpt-oss-120b",
    "MISTRAL_API_KEY": "mistral-medium-latest",
    "OLLAMA_API_KEY": "ollama/qwen3",
}
WIRES = ["gpt-5.5", "claude-sonnet-5-6", "openai-compat/local"]


@pytest.fixture
def bare(monkeypatch):
    """An environment with no variables, which the test may fill."""
    monkeypatch.setattr(os, "environ", {})
    return os.environ


@pytest.fixture
def run(scripted_model, tmp_path):
    async def run(prompt="Go", **options):
        async with create_agent(NativeAgent()) as agent:
            return await agent.prompt(prompt, repo_path=tmp_path, **options)

    return run


def credentials(**options):
    return NativeAgent().credentials(parse_options(options))


@pytest.mark.parametrize(
    ("model", "base_url", "expected"),
    [
        ("o3", None, ("openai", "o3", OPENAI)),
        ("gpt-5.5", LOCAL, ("openai", "gpt-5.5", LOCAL)),
        ("openai/my-tune", None, ("openai", "my-tune", OPENAI)),
        ("claude-opus-5", None, ("anthropic", "claude-opus-5", "https://api.anthropic.com")),
        ("anthropic/x", LOCAL, ("anthropic", "x", "http://127.0.0.1:8000")),
        ("gemini-3", None, ("gemini", "gemini-3", "https://generativelanguage.googleapis.com/v1beta")),
        ("deepseek-chat", None, ("deepseek", "deepseek-chat", "https://api.deepseek.com")),
        ("deepseek-r1", LOCAL, ("openai-compat", "deepseek-r1", LOCAL)),
        ("gpt-oss-20b", LOCAL, ("openai-compat", "gpt-oss-20b", LOCAL)),
        ("groq/qwen/qwen3-32b", None, ("groq", "qwen/qwen3-32b", "https://api.groq.com/openai/v1")),
        ("devstral-latest", None, ("mistral", "devstral-latest", "https://api.mistral.ai/v1")),
        ("ollama/qwen3:8b", None, ("ollama", "qwen3:8b", "http://localhost:11434/v1")),
        ("ollama/qwen3", LOCAL + "/", ("ollama", "qwen3", LOCAL)),
        ("Qwen/Qwen3-32B", LOCAL, ("openai-compat", "Qwen/Qwen3-32B", LOCAL)),
        ("openai-compat/openai/gpt-oss-20b", LOCAL, ("openai-compat", "openai/gpt-oss-20b", LOCAL)),
    ],
)
def test_a_name_chooses_the_provider(model, base_url, expected, bare):
    found = route(model, base_url)
    assert (found.provider.name, found.model, found.base_url) == expected


@pytest.mark.parametrize(("host", "url"), [("box", "http://box:11434/v1"), ("box:1", "http://box:1/v1")])
def test_ollamas_own_variable_needs_no_scheme(host, url, bare):
    bare["OLLAMA_HOST"] = host
    assert credentials(model="ollama/qwen3").base_url == url


@pytest.mark.parametrize("model", ["qwen3", "openai-compat/qwen3", "openai/", "antropic/claude-opus-5"])
def test_an_unknown_model_lists_the_forms(model, bare):
    with pytest.raises(ConfigError, match=r"claude-.*groq/NAME.*ollama/NAME.*base_url.*openai-compat/NAME"):
        credentials(model=model, api_key="sk-given")


@pytest.mark.parametrize("variable", list(NAMES)[:-1])
def test_a_missing_key_is_named_and_no_other_is_taken(variable, bare):
    with pytest.raises(ConfigError, match=variable):
        credentials()
    bare.update({name: "another" for name in NAMES if name != variable})
    with pytest.raises(ConfigError, match=f"Set {variable}"):
        credentials(model=NAMES[variable])


@pytest.mark.parametrize("variable", NAMES)
def test_a_variables_key_goes_only_to_its_own_provider(variable, bare):
    bare.update({name: name.lower() for name in NAMES})
    account = credentials(model=NAMES[variable])
    assert account.api_key == variable.lower() and account.api_key not in repr(account)
    assert credentials(model=NAMES[variable], base_url=LOCAL).api_key is None
    assert credentials(model=NAMES[variable], base_url=account.base_url + ".example.invalid").api_key is None
    assert credentials(model=NAMES[variable], base_url=LOCAL, api_key="given").api_key == "given"


def test_a_key_in_auth_goes_only_to_its_own_provider(bare):
    auth = {"openai_api_key": "for-openai", "anthropic_api_key": "for-anthropic"}
    assert credentials(model="claude-opus-5", auth=auth).api_key == "for-anthropic"
    assert credentials(model="ollama/qwen3", auth=auth).api_key is None
    assert credentials(model="qwen3", base_url=LOCAL, auth=auth).api_key is None


def test_a_second_model_has_its_own_providers_key(bare):
    bare["GEMINI_API_KEY"] = "for-gemini"
    main = credentials(model="claude-opus-5", api_key="given", base_url=LOCAL)
    assert beside(main, "claude-haiku-4-5").api_key == "given"
    other = beside(main, "gemini-3.8-flash")
    assert other.api_key == "for-gemini" and other.route.official


def test_with_no_model_the_first_provider_with_a_key_is_chosen(bare):
    for variable in reversed(list(NAMES)[:-1]):
        bare[variable] = "key"
        assert credentials().route == route(NAMES[variable], None)
    bare["ANTHROPIC_MODEL"] = "claude-opus-5"
    assert credentials(auth={"anthropic_api_key": "key"}).route.model == "claude-opus-5"
    assert credentials(api_key="sk-ant-made-up").route.provider.name == "anthropic"


@pytest.mark.parametrize(
    ("name", "value"), [("OPENAI_API_KEY", "sk-a\nb"), ("OPENAI_BASE_URL", "localhost:8000")]
)
def test_a_malformed_variable_is_named(bare, name, value):
    bare[name] = value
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


@pytest.mark.parametrize("provider", [each for each in providers.PROVIDERS.values() if each.default_model])
def test_a_hosted_model_has_its_providers_price_and_window(provider, bare):
    found = route(f"{provider.name}/{provider.default_model}", None)
    price = genai_prices.calc_price(
        genai_prices.Usage(input_tokens=1), found.priced_as, provider_id="litellm"
    )
    assert price.provider.id == provider.prices
    assert 100_000 < found.context_window <= (price.model.context_window or found.context_window)


@pytest.mark.parametrize("model", ["ollama/deepseek-r1", "deepseek-r1", "openai-compat/claude-opus-5"])
async def test_a_local_model_has_no_price(model, run, scripted_model):
    scripted_model.script(say("Done"))
    options = {"model": model, "base_url": f"{scripted_model.url}/v1"}
    usage = (await run(**options)).usage
    assert usage.input_tokens and usage.cost_usd is None
    with pytest.raises(UnsupportedError, match="price"):
        await run(**options, max_cost_usd=1)


async def test_an_image_for_a_model_without_vision_is_refused(run):
    with pytest.raises(UnsupportedError, match="cannot see images"):
        await run(["Look", Image(PNG)], model="deepseek-chat", api_key="made-up")


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("gpt-5.5", {"max_output_tokens": 2000, "reasoning": {"effort": "low", "summary": "auto"}}),
        ("claude-sonnet-4-6", {"max_tokens": 2000, "output_config": {"effort": "low"}}),
        ("claude-haiku-4-5", {"thinking": {"type": "enabled", "budget_tokens": 1500}, "output_config": None}),
        ("deepseek/deepseek-v4-pro", {"max_tokens": 2000, "thinking": {"type": "enabled"}}),
        ("groq/openai/gpt-oss-120b", {"max_completion_tokens": 2000, "stream_options": None}),
        ("mistral/mistral-medium-latest", {"max_tokens": 2000, "stream_options": None}),
        ("ollama/qwen3", {"max_tokens": 2000, "reasoning_effort": "low"}),
    ],
)
async def test_each_provider_does_a_task_with_the_options(model, expected, run, scripted_model, tmp_path):
    scripted_model.script([think("Hm"), write("a.txt", "a")], say("Done"))
    options = {"reasoning": "low", "temperature": 1, "max_output_tokens": 2000}
    result = await run(model=model, base_url=f"{scripted_model.url}/v1", api_key="its-own", **options)
    assert (result.text, (tmp_path / "a.txt").read_text()) == ("Done", "a")
    request = scripted_model.ledger[1]
    assert {name: request.body.get(name) for name in expected} == expected
    assert (request.api_key, request.body["temperature"]) == ("its-own", 1)


async def test_a_registered_provider_is_used_like_the_others(run, scripted_model, monkeypatch):
    monkeypatch.setitem(providers.PROVIDERS, "mine", None)
    register_provider(
        "mine", base_url=f"{scripted_model.url}/v1", key_variable="MY_KEY", context_window=50_000
    )
    with pytest.raises(ConfigError, match="Set MY_KEY"):
        await run(model="mine/big")
    monkeypatch.setenv("MY_KEY", "its-own")
    scripted_model.script(say("Done"))
    assert (await run(model="mine/big")).text == "Done"
    [request] = scripted_model.ledger
    assert (request.api, request.model, request.api_key) == ("chat", "big", "its-own")
    assert route("mine/big", None).context_window == 50_000


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("openai", {}, "built in"),
        ("a/b", {}, "only letters"),
        ("mine", {"wire": "respones"}, 'did you mean "responses"'),
        ("mine", {"base_url": "box:1"}, "must start with"),
    ],
)
def test_a_bad_provider_is_explained(name, fields, message):
    with pytest.raises(ConfigError, match=message):
        register_provider(name, **{"base_url": LOCAL} | fields)


class Unstreamed(agents.OpenAIChatCompletionsModel):
    def stream_response(self, *args, **kwargs):
        raise NotImplementedError


@pytest.mark.parametrize("kind", [agents.OpenAIChatCompletionsModel, agents.OpenAIResponsesModel, Unstreamed])
async def test_any_agents_model_can_be_the_model(kind, run, scripted_model, tmp_path, monkeypatch):
    monkeypatch.setattr(failures, "FIRST_PAUSE", 0.001)
    steps = [[say("Well"), write(name, "a")] for name in ("a.txt", "b.txt")]
    scripted_model.script(fail(503), *steps, say("Done"))
    async with openai.AsyncOpenAI(max_retries=0) as client:
        result = await run(model=kind("theirs", client), temperature=0.5)
        assert (result.text, sorted(os.listdir(tmp_path))) == ("Done", ["a.txt", "b.txt"])
        assert (result.usage.input_tokens, result.usage.cost_usd) == (scripted_model.usage.input_tokens, None)
        last = scripted_model.ledger[-1]
        assert (last.body["temperature"], len(last.tool_results), last.text.count("Well")) == (0.5, 2, 2)
        scripted_model.script(fail(401))
        assert (await run(model=kind("theirs", client))).error.code == "auth"


async def test_another_object_is_no_model(run):
    with pytest.raises(ConfigError, match=r"instance of agents\.Model"):
        await run(model=agents.OpenAIResponsesModel)


@pytest.mark.parametrize(("model", "loaded"), [("gpt-5.5", "[]"), ("claude-opus-5", "['anthropic']")])
def test_only_the_chosen_sdk_is_imported_and_not_on_the_loop(model, loaded, scripted_model, tmp_path):
    scripted_model.script(fail(500, retry_after=0), say("Done"))
    program = f"""if True:
        import asyncio, sys, threading
        from code_agent import NativeAgent, create_agent

        class Spy:
            def find_spec(self, name, *rest):
                if name.startswith("anthropic"):
                    assert threading.current_thread() is not threading.main_thread()

        sys.meta_path.insert(0, Spy())
        asyncio.run(create_agent(NativeAgent(model={model!r})).prompt("Go")).raise_for_status()
        print(sorted(sys.modules.keys() & {{"anthropic", "google.auth"}}))
    """
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == (loaded, "")


@pytest.mark.parametrize("model", WIRES)
async def test_a_step_encodes_only_what_is_new(model, run, scripted_model, tmp_path, monkeypatch):
    encoded, encode = [], encoding.encode
    monkeypatch.setattr(encoding, "encode", lambda value: encoded.append(value) or encode(value))
    scripted_model.script(*(read(f"{n}.txt") for n in range(20)), say("Done"))
    assert (await run(model=model)).text == "Done"
    assert len(encoded) == 1 + 2 * 20


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 12), st.lists(st.sampled_from(["user", "assistant"]), max_size=4))))
def test_the_cached_bytes_are_those_of_a_fresh_encoding(changes):
    def translate(turn, before):
        return [{"turn": turn, "after": len(before)}]

    cached, items = encoding.EncodedHistory(translate), []
    for step, (keep, roles) in enumerate(changes):
        items = items[:keep] + [{"role": role, "content": step} for role in roles]
        assert cached.encoded(items) == encoding.EncodedHistory(translate).encoded(items)


@pytest.mark.parametrize("model", WIRES)
async def test_a_large_image_arrives_whole_after_a_retry(model, run, scripted_model):
    image = Image(PNG + os.urandom(2**20))
    scripted_model.script(fail(500, retry_after=0), say("Done"))
    assert (await run(["é", image, "and", image], model=model)).text == "Done"
    assert scripted_model.ledger[1].images == [image.data_url] * 2


async def test_encoding_the_largest_image_does_not_hold_the_loop():
    url, longest, size = Image(PNG + bytes(19 * 2**20)).data_url, 0, 0
    gc.collect()
    start = time.thread_time()
    body = encoding.Body(encoding.encode({"url": encoding.Picture(url)}))
    async for chunk in body:
        longest, size = max(longest, time.thread_time() - start), size + len(chunk)
        await asyncio.sleep(0)
        start = time.thread_time()
    assert longest < 0.01 and size == body.size == len(json.dumps({"url": url}, separators=(",", ":")))
