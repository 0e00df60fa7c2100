"""The native loop against a real llama.cpp server and a real, tiny model. See docs/providers.md."""

import json
import shutil
import socket
import subprocess
import time
from pathlib import Path

import httpx2
import pytest

from code_agent import NativeAgent, create_agent

pytestmark = [pytest.mark.llama, pytest.mark.timeout(600)]

# The model's own template has no place for tools. This is ChatML with calls in the Hermes form, and with
# examples, without which so small a model makes up the result.
TEMPLATE = """
{%- for message in messages -%}
{{- '<|im_start|>' + ('user' if message.role == 'tool' else message.role) + '\n' -}}
{%- if message.role == 'tool' -%}
{{- '<tool_response>\n' + message.content + '\n</tool_response>' -}}
{%- else -%}{{- message.content or '' -}}{%- endif -%}
{%- if loop.first and tools -%}
{{- '\n<tools>\n' -}}{%- for tool in tools -%}{{- tool | tojson -}}{%- endfor -%}
{{- '\n</tools>' -}}
{%- for city, sky in [('Rome', 'rainy'), ('Oslo', 'windy'), ('Lima', 'cloudy')] -%}
{{- '<|im_end|>\n<|im_start|>user\nWhat is the weather in ' + city + '?<|im_end|>\n' -}}
{{- '<|im_start|>assistant\n<tool_call>\n{"name": "weather", "arguments": {"city": "' + city + '"}}\n' -}}
{{- '</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\n' + sky + '\n</tool_response><|im_end|>\n' -}}
{{- '<|im_start|>assistant\nIt is ' + sky + ' in ' + city + '.' -}}
{%- endfor -%}
{%- endif -%}
{%- for call in message.tool_calls or [] -%}
{{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' -}}
{{- call.function.arguments | tojson -}}{{- '}\n</tool_call>' -}}
{%- endfor -%}
{{- '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' -}}{%- endif -%}
"""


def convert(source, target):
    """Write a Llama checkpoint as GGUF. llama.cpp's own script would need torch."""
    import gguf
    import numpy as np
    import safetensors

    config = json.loads((source / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {each["content"] for each in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if each in special else 1 for each in tokens])
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in safetensors.deserialize((source / "model.safetensors").read_bytes()):
        assert tensor["dtype"] == "BF16"
        data = (np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)
        data = data.reshape(shape := tensor["shape"])
        if count := heads.get(name.split(".")[-2]):  # llama.cpp pairs the rotary halves in another order
            data = data.reshape(count, 2, -1, shape[1]).swapaxes(1, 2).reshape(shape)
        name = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(name, data.astype(np.float16) if data.ndim > 1 else data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def base_url(tmp_path_factory):
    from huggingface_hub import snapshot_download

    program = shutil.which("llama-server")
    assert program, "Put llama.cpp's llama-server on the PATH."
    folder = tmp_path_factory.mktemp("llama")
    files = ["*.json", "model.safetensors"]
    convert(
        Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)), folder / "m"
    )
    (folder / "template").write_text(TEMPLATE)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"-m m --chat-template-file template --jinja -c 2048 -np 1 -t 1 --host 127.0.0.1 --port {port}"
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen([program, *options.split()], cwd=folder, env={}, stdout=log, stderr=log) as server,
    ):
        try:
            while not is_ready(f"http://127.0.0.1:{port}/health"):
                assert server.poll() is None, (folder / "log").read_text()
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def is_ready(url):
    try:
        return httpx2.get(url, trust_env=False).is_success
    except httpx2.TransportError:
        return False


@pytest.fixture
async def agent(base_url, scripted_model, tmp_path):
    """The scripted model is here only for its environment, which has no real key or home."""
    adapter = NativeAgent(model="smollm2", base_url=base_url, temperature=0, max_output_tokens=80)
    prompt = {"replace": "Answer with the help of these tools."}
    async with create_agent(adapter, repo_path=tmp_path, tools={"allow": []}, system_prompt=prompt) as agent:
        yield agent


async def test_a_streamed_tool_round_trip(agent):
    asked, events = [], []

    def weather(city: str) -> str:
        """Get the weather in a city."""
        asked.append(city)
        return "foggy"

    question = "What is the weather in Paris?"
    result = await agent.prompt(question, custom_tools=[weather], max_turns=4, on_event=events.append)
    print(result.status, asked, repr(result.text), result.usage)
    assert (result.status, asked) == ("completed", ["Paris"])
    assert "foggy" in result.text and sum(event.type == "token" for event in events) > 1
    assert result.usage.input_tokens > result.usage.cached_input_tokens > 0 and result.usage.cost_usd is None


async def test_a_prompt_beyond_the_window_is_an_overflow(agent):
    assert (await agent.prompt("word " * 5000)).error.code == "context_overflow"
