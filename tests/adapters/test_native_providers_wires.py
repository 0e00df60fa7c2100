"""The Anthropic and Gemini wires, against servers that refuse what the real ones are documented to."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs

import httpx2
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from code_agent import Image, NativeAgent, create_agent
from code_agent.errors import ConfigError, UnsupportedError
from code_agent.options import Auth
from code_agent.testing import say, think, write
from code_agent_native import failures
from code_agent_native.accounts import Account, Given
from code_agent_native.messages import MessagesModel
from code_agent_native.providers import route
from code_agent_native.tuning import Tuning
from code_agent_native.vertex import find_vertex

PNG = b"\x89PNG\r\n\x1a\n"
GEMINI, CLAUDE = "gemini-3.8-flash", "claude-sonnet-5-6"
SEARCH = {"native": {"google_search": True}}


def only(fields, *allowed):
    assert fields.keys() <= {*allowed}, f"Unknown name {fields.keys() - {*allowed}}"


def check_gemini(path, body, issued):
    assert re.search(r"/models/[\w.-]+:streamGenerateContent\?alt=sse$", path)
    only(body, "contents", "systemInstruction", "tools", "toolConfig", "generationConfig")
    only(config := body.get("generationConfig", {}), "temperature", "maxOutputTokens", "thinkingConfig")
    older = "gemini-2" in path
    only(config.get("thinkingConfig", {}), "includeThoughts", "thinkingBudget" if older else "thinkingLevel")
    for tool in body.get("tools", ()):
        [kind] = tool
        assert kind == "functionDeclarations" or body["toolConfig"]["includeServerSideToolInvocations"]
        for function in tool.get("functionDeclarations", ()):
            only(function, "name", "description", "parametersJsonSchema")
            assert re.fullmatch(r"[a-zA-Z_][\w.:-]{0,127}", function["name"])
            assert function["parametersJsonSchema"]["type"] == "object"
    contents, waiting = body["contents"], []
    assert contents[0]["role"] == contents[-1]["role"] == "user"
    for content in contents:
        only(content, "role", "parts")
        assert content["role"] in ("user", "model") and content["parts"], "contents.parts must not be empty"
        for part in content["parts"]:
            [data] = part.keys() - {"thought", "thoughtSignature"}
            assert data in (
                "text",
                "inlineData",
                "functionCall",
                "functionResponse",
                "toolCall",
                "toolResponse",
            )
            signature = part.get("thoughtSignature")
            valid = signature in (None, "skip_thought_signature_validator") or f'"{signature}"' in issued
            assert valid, "Corrupted thought signature."
        answers = [part["functionResponse"] for part in content["parts"] if "functionResponse" in part]
        assert [(each.get("id"), each["name"]) for each in answers] == waiting, "answers must match the calls"
        assert len(answers) in (0, len(content["parts"]))
        assert all(isinstance(each["response"], dict) for each in answers)
        calls = [part for part in content["parts"] if "functionCall" in part]
        assert older or not calls or "thoughtSignature" in calls[0], "missing a thought_signature"
        assert all(isinstance(part["functionCall"]["args"], dict) for part in calls)
        waiting = [(part["functionCall"].get("id"), part["functionCall"]["name"]) for part in calls]


def check_claude(path, body, issued):
    assert body["max_tokens"] and json.dumps(body).count('"cache_control"') <= 4
    fields = {
        "text": ["text"],
        "image": ["source"],
        "thinking": ["thinking", "signature"],
        "redacted_thinking": ["data"],
        "tool_use": ["id", "name", "input"],
        "tool_result": ["tool_use_id", "content"],
    }
    waiting = []
    for message in body["messages"]:
        content = message["content"]
        assert content and [each.get("tool_use_id") for each in content[: len(waiting)]] == waiting
        for block in content:
            assert block.keys() == {"type", *fields[block["type"]]}
            assert block.get("text", "x").strip(), "text content blocks must contain non-whitespace text"
            assert re.fullmatch(r"[\w-]+", block.get("id", "x"))
            assert block.get("signature", "") in issued, "Invalid `signature` in `thinking` block"
        waiting = [block["id"] for block in content if block["type"] == "tool_use"]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_POST(self):
        server, data = self.server, self.rfile.read(int(self.headers["content-length"]))
        if self.path == "/token":
            server.grants.append(parse_qs(data.decode()))
            return self.answer(*server.token)
        body = json.loads(data)
        server.seen.append((self.path, self.headers))
        try:
            (check_claude if self.path == "/v1/messages" else check_gemini)(self.path, body, server.issued)
        except (AssertionError, LookupError, ValueError) as error:
            return self.answer(400, {"error": {"code": 400, "message": repr(error)}})
        server.bodies.append(body)
        reply = server.replies.pop(0)
        server.issued += json.dumps(reply)
        return self.answer(*reply) if isinstance(reply, tuple) else self.answer(200, reply)

    def answer(self, status, content, headers=None):
        streams = isinstance(content, list)
        text = (
            "".join(f"data: {json.dumps(each)}\r\n\r\n" for each in content)
            if streams
            else json.dumps(content)
        )
        self.send_response(status)
        self.send_header("content-type", "text/event-stream" if streams else "application/json")
        for header in (headers or {}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def server(scripted_model, monkeypatch):
    monkeypatch.setattr(failures, "FIRST_PAUSE", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.seen, server.grants, server.issued = [], [], [], ""
        server.url = f"http://127.0.0.1:{server.server_port}"
        for name in ("GOOGLE_GEMINI_BASE_URL", "GOOGLE_VERTEX_BASE_URL", "ANTHROPIC_BASE_URL"):
            monkeypatch.setenv(name, server.url)
        monkeypatch.setenv("GEMINI_API_KEY", "for-gemini")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
async def run(server, tmp_path):
    async def run(*replies, prompt="Go", model=GEMINI, **options):
        server.replies, run.events = list(replies), []
        return await agent.prompt(prompt, model=model, on_event=run.events.append, **options)

    async with create_agent(NativeAgent(), repo_path=tmp_path) as agent:
        yield run


def thoughts(run):
    return "".join(event.content for event in run.events if event.type == "reasoning")


def gemini(*parts, finish="STOP", **last):
    usage = {
        "promptTokenCount": 100,
        "cachedContentTokenCount": 40,
        "candidatesTokenCount": 7,
        "thoughtsTokenCount": 3,
    }
    chunks = [{"content": {"role": "model", "parts": [part]}} for part in parts]
    return [
        {"candidates": [each], "usageMetadata": usage} for each in (*chunks, {"finishReason": finish, **last})
    ]


def writing(name, **fields):
    return {"functionCall": {"name": "Write", "args": {"file_path": name, "content": "a"}, **fields}}


def claude(*blocks, stop="end_turn"):
    usage = {"input_tokens": 5, "cache_read_input_tokens": 40, "cache_creation_input_tokens": 55}
    events = [{"type": "message_start", "message": {"usage": usage}}, {"type": "ping"}]
    for index, block in enumerate(blocks):
        streamed = {name: block[name] for name in ("thinking", "signature", "text") if name in block}
        start = block | dict.fromkeys(streamed, "")
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [
            {"type": "content_block_delta", "index": index, "delta": {"type": f"{name}_delta", name: value}}
            for name, value in streamed.items()
        ]
    ending = {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 10}}
    return [*events, ending, {"type": "message_stop"}]


def using(name):
    return {
        "type": "tool_use",
        "id": "toolu_1",
        "name": "Write",
        "input": {"file_path": name, "content": "a"},
    }


DONE = {GEMINI: gemini({"text": "Done"}), CLAUDE: claude({"type": "text", "text": "Done"})}
THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "claudes"}
WORK = {
    GEMINI: gemini(writing("a.txt", id="a:1") | {"thoughtSignature": "geminis"}),
    CLAUDE: claude(THINKING, using("a.txt")),
}


async def test_claude_caches_and_gets_its_thinking_back(run, server, tmp_path):
    signed = [THINKING, {"type": "redacted_thinking", "data": "secret"}, THINKING | {"thinking": ""}]
    result = await run(
        claude(*signed, {"type": "text", "text": "\n"}, using("a.txt")), DONE[CLAUDE], model=CLAUDE
    )
    assert (result.text, thoughts(run), (tmp_path / "a.txt").read_text()) == ("Done", "Hm.", "a")
    first, second = server.bodies
    assert second["messages"][1]["content"] == [*signed, using("a.txt")]
    assert first == second | {"messages": second["messages"][:1]}
    assert all("cache_control" in each for each in (first, first["tools"][-1], first["system"][-1]))
    usage = result.usage
    assert (usage.input_tokens, usage.cached_input_tokens, usage.output_tokens) == (200, 80, 20)
    assert usage.cost_usd > 0


async def test_another_server_gets_nothing_of_the_anthropic_account(run, server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "private")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Token: private\nauthorization: Bearer private")
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    await run(DONE[CLAUDE], model=CLAUDE)
    monkeypatch.delenv("ANTHROPIC_BASE_URL")
    for key in (None, "its-own"):
        assert (await run(DONE[CLAUDE], model=CLAUDE, base_url=server.url, api_key=key)).text == "Done"
    sent = [(each["authorization"], each["x-token"]) for _, each in server.seen]
    assert sent == [("Bearer private", "private"), (None, None), ("Bearer its-own", None)]
    assert all(each["anthropic-version"] for _, each in server.seen)


@pytest.mark.parametrize(
    "options",
    [
        {"model": "claude-opus-5-5", "reasoning": "off"},
        {"model": "claude-haiku-4-5", "reasoning": "low", "max_output_tokens": 500},
    ],
)
async def test_thinking_that_claude_cannot_do_is_refused(options, run):
    with pytest.raises(UnsupportedError, match="think"):
        await run(**options)


async def test_gemini_gets_its_signatures_back_on_their_parts(run, server, tmp_path):
    calls = [writing("a.txt", id="1") | {"thoughtSignature": "one"}, writing("b.txt")]
    parts = [
        {"text": "Hm.", "thought": True},
        {"text": "We"},
        {"text": "ll"},
        {"text": "", "thoughtSignature": "two"},
    ]
    options = {"reasoning": "high", "temperature": 0, "max_output_tokens": 99}
    result = await run(gemini(*parts, *calls), DONE[GEMINI], **options)
    assert (result.text, thoughts(run), len(list(tmp_path.iterdir()))) == ("Done", "Hm.", 2)
    body, (path, headers) = server.bodies[1], server.seen[1]
    assert body["contents"][1]["parts"] == [{"text": "Well", "thoughtSignature": "two"}, *calls]
    thinking = {"thinkingLevel": "HIGH", "includeThoughts": True}
    assert body["generationConfig"] == {"temperature": 0, "maxOutputTokens": 99, "thinkingConfig": thinking}
    assert path.startswith(f"/v1beta/models/{GEMINI}:")
    assert (headers["x-goog-api-key"], headers["authorization"]) == ("for-gemini", None)
    usage = result.usage
    assert (usage.input_tokens, usage.cached_input_tokens, usage.output_tokens) == (200, 80, 20)
    assert usage.cost_usd > 0


async def test_an_older_gemini_has_a_budget_and_sees_images(run, server, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    reading = gemini(
        {"functionCall": {"name": "Read", "args": {"file_path": "a.png"}}}, {"functionCall": {"name": "LS"}}
    )
    await run(reading, DONE[GEMINI], prompt=["Look", Image(PNG)], model="gemini-2.5-flash", reasoning="off")
    contents = server.bodies[1]["contents"]
    picture = {"inlineData": {"mimeType": "image/png", "data": Image(PNG).base64}}
    assert contents[0]["parts"][1] == contents[3]["parts"][0] == picture
    assert server.bodies[1]["generationConfig"]["thinkingConfig"]["thinkingBudget"] == 0


@pytest.mark.parametrize(
    ("reply", "model", "told"),
    [
        (gemini(finish="MALFORMED_FUNCTION_CALL", finishMessage="default_api.Write(a"), GEMINI, "not a JSON"),
        (gemini(writing("a.txt"), finish="MAX_TOKENS"), GEMINI, "cut off"),
        (claude(using("a.txt"), stop="max_tokens"), CLAUDE, "cut off"),
    ],
)
async def test_a_spoilt_call_goes_back_to_the_model(reply, model, told, run, server, tmp_path):
    assert (await run(reply, DONE[model], model=model)).text == "Done"
    assert told in json.dumps(server.bodies[1]) and not list(tmp_path.iterdir())


async def test_a_paused_reply_goes_back_as_it_is(run, server):
    blocks = [THINKING, {"type": "text", "text": "So far"}]
    result = await run(claude(*blocks, stop="pause_turn"), DONE[CLAUDE], model=CLAUDE)
    assert (result.status, result.text) == ("completed", "Done")
    assert server.bodies[1]["messages"][1:] == [{"role": "assistant", "content": blocks}]


async def test_a_paused_question_with_no_tools_is_finished_too(server):
    paused = claude({"type": "text", "text": "So far. "}, stop="pause_turn")
    async with httpx2.AsyncClient() as http:
        account = Account("test", "key", server.url, route=route(CLAUDE, server.url), given=Given(Auth(), {}))
        model = MessagesModel(account, Tuning(), SimpleNamespace(spent=lambda step: None), http)
        server.replies = [paused, DONE[CLAUDE]]
        assert await model.ask("", [{"role": "user", "content": "Go"}]) == "So far. Done"
    assert server.bodies[1]["messages"][-1]["content"] == [{"type": "text", "text": "So far. "}]


@pytest.mark.parametrize(
    "void",
    [
        claude(using("a.txt"), stop="schema_enforcement_failed"),
        claude(using("a.txt"), stop="server_timeout"),
        claude(stop="pause_turn"),
    ],
)
async def test_a_void_reply_is_billed_and_asked_for_again(void, run, server, tmp_path):
    result = await run(void, DONE[CLAUDE], model=CLAUDE)
    assert (result.text, result.usage.output_tokens) == ("Done", 20)
    assert server.bodies[0] == server.bodies[1] and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("reply", "model"),
    [
        (claude(using("a.txt"), using("b.txt"), stop="refusal"), CLAUDE),
        (gemini(writing("a.txt"), writing("b.txt"), finish="IMAGE_SAFETY"), GEMINI),
    ],
)
async def test_no_call_of_a_refused_reply_runs(reply, model, run, tmp_path):
    assert "content filter" in (await run(reply, model=model)).error.message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("model", [GEMINI, CLAUDE])
@pytest.mark.parametrize(
    ("status", "headers", "requests"),
    [
        (503, {"X-Should-Retry": "false"}, 1),
        (400, {"X-Should-Retry": "true"}, 2),
        (429, {"Retry-After": "Fri, 31 Dec 2100 23:59:59 GMT"}, 1),
        (429, {"Retry-After": "Fri, 31 Dec 1999 23:59:59 GMT"}, 2),
        (429, {"Retry-After": "soon"}, 2),
    ],
)
async def test_the_server_says_whether_to_retry(status, headers, requests, model, run, server):
    result = await run((*refusal(status, "No"), headers), DONE[model], model=model)
    assert (len(server.bodies), result.status) == (requests, "completed" if requests == 2 else "failed")


def test_a_date_to_retry_at_is_waited_for(monkeypatch):
    monkeypatch.setattr(failures, "time", SimpleNamespace(time=lambda: 10))
    assert failures.Failure("No", 429, {"retry-after": "Thu, 01 Jan 1970 00:00:40 GMT"}).pause(0) == 30


@pytest.mark.parametrize(
    ("kind", "code"),
    [("billing_error", "quota"), ("permission_error", "auth"), ("not_found_error", "bad_request")],
)
async def test_a_lasting_error_inside_a_stream_is_not_retried(kind, code, run, server):
    result = await run([{"type": "error", "error": {"type": kind, "message": "No"}}], model=CLAUDE)
    assert (result.error.code, len(server.bodies)) == (code, 1)


def refusal(status, message, *details):
    return status, {"error": {"code": status, "message": message, "details": details}}


SPENT = "You exceeded your current quota"


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (refusal(400, "API key not valid.", {"reason": "API_KEY_INVALID"}), "auth"),
        (refusal(429, SPENT, {"violations": [{"quotaId": "RequestsPerDayPerProject"}]}), "quota"),
        (
            refusal(429, SPENT, {"violations": [{"quotaId": "RequestsPerMinute"}]}, {"retryDelay": "99s"}),
            "rate_limit",
        ),
        (
            refusal(400, "The input token count (9) exceeds the maximum number of tokens allowed (8)."),
            "context_overflow",
        ),
        ([{"promptFeedback": {"blockReason": "SAFETY"}}], "bad_request"),
        (gemini(finish="RECITATION"), "bad_request"),
    ],
)
async def test_geminis_failures_have_the_right_code(reply, code, run, server):
    assert ((await run(reply)).error.code, len(server.bodies)) == (code, 1)


@pytest.mark.parametrize("model", DONE)
async def test_a_broken_stream_is_retried_and_its_call_runs_once(model, run):
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    await run(WORK[model][:-1][:4], [error], WORK[model], DONE[model], model=model)
    assert [event.type for event in run.events].count("tool_call") == 1


@pytest.mark.parametrize("first", [GEMINI, CLAUDE, "gpt-5.5", "openai-compat/local"])
@pytest.mark.parametrize("second", [GEMINI, CLAUDE, "gpt-5.5", "deepseek/deepseek-chat"])
async def test_a_session_goes_on_with_any_provider(first, second, run, server, scripted_model, monkeypatch):
    monkeypatch.setenv("DEEPSEEK_BASE_URL", f"{scripted_model.url}/v1")
    if first not in DONE:
        scripted_model.script([think("Hm."), write("a.txt", "a")], say("Done"))
    earlier = await run(WORK.get(first), DONE.get(first), model=first)
    scripted_model.script(say("Done"))
    assert (await run(DONE.get(second), model=second, resume=earlier.session_id)).text == "Done"
    sent = json.dumps(server.bodies[-1] if second in DONE else scripted_model.ledger[-1].body)
    assert re.search(r'"(functionResponse|tool_result|function_call_output|tool_call_id)"', sent)
    signatures = {GEMINI: "geminis", CLAUDE: "claudes", "gpt-5.5": '"encrypted_content":'}
    assert [model for model, mark in signatures.items() if mark in sent] == [first] * (first == second)
    assert "provider_data" not in sent


@pytest.mark.parametrize("model", DONE)
async def test_signatures_that_no_longer_hold_are_dropped_once(model, run, server):
    earlier = await run(WORK[model], DONE[model], model=model)
    server.issued, again = "", json.loads(re.sub("geminis|claudes", "fresh", json.dumps(WORK[model])))
    assert (await run(again, DONE[model], model=model, resume=earlier.session_id)).text == "Done"
    assert len(server.seen) == 5 and re.findall(
        '"(geminis|claudes|fresh)"', json.dumps(server.bodies[-1])
    ) == ["fresh"]


@pytest.mark.parametrize("options", [{"network": True}, {"permission_mode": "permissive"}])
async def test_google_search_is_offered_reported_and_replayed(options, run, server):
    parts = [{"toolCall": {"id": "s"}, "thoughtSignature": "a"}, {"toolResponse": {"id": "s"}}]
    parts += [writing("a.txt") | {"thoughtSignature": "b"}]
    found = {
        "webSearchQueries": ["news"],
        "groundingChunks": [{"web": {"title": "A", "uri": "https://a.invalid"}}],
    }
    await run(gemini(*parts, groundingMetadata=found), DONE[GEMINI], vendor=SEARCH, **options)
    assert {"googleSearch": {}} in server.bodies[0]["tools"]
    assert server.bodies[1]["contents"][1]["parts"] == parts
    assert thoughts(run) == "Searched Google for: news\nSource: A https://a.invalid\n"
    await run(DONE[GEMINI], **options)
    assert "googleSearch" not in json.dumps(server.bodies[2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": False}, "network=True"),
        ({"tools": {"deny": ["Web*"]}}, "switched off"),
        ({"tools": {"allow": ["Read"]}}, "switched off"),
        ({"tools": {"ask": ["WebSearch"]}}, "needs approval"),
        ({"model": CLAUDE}, "needs a Gemini"),
        ({"model": "gemini-2.5-pro"}, "Gemini 3"),
    ],
)
async def test_google_search_is_refused(options, message, run, server):
    with pytest.raises((ConfigError, UnsupportedError), match=message):
        await run(vendor=SEARCH, **{"network": True} | options)
    assert not server.seen


@pytest.fixture
def login(server, tmp_path_factory, monkeypatch):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"client_email": "made-up@example.invalid", "private_key": key.decode()}
    file = tmp_path_factory.mktemp("google") / "key.json"
    file.write_text(json.dumps({"type": "service_account", "token_uri": f"{server.url}/token", **account}))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "made-up")
    server.token = 200, {"access_token": "short-lived", "expires_in": 3600}
    return file


@pytest.mark.parametrize(("lasts", "grants"), [(3600, 1), (1, 2)])
async def test_vertex_trades_the_file_for_a_token_until_it_expires(
    lasts, grants, login, run, server, monkeypatch
):
    monkeypatch.setenv("GOOGLE_GENAI_USE_VERTEXAI", "true")
    server.token[1]["expires_in"] = lasts
    with pytest.raises(ConfigError, match="send_login_to"):
        await run()
    result = await run(WORK[GEMINI], DONE[GEMINI], auth={"send_login_to": [server.url]})
    assert result.text == "Done" and result.usage.cost_usd > 0
    path, headers = server.seen[1]
    assert path.startswith(f"/v1/projects/made-up/locations/global/publishers/google/models/{GEMINI}:")
    assert (headers["authorization"], headers["x-goog-api-key"]) == ("Bearer short-lived", None)
    assert len(server.grants) == grants and server.grants[0]["assertion"]


async def test_vertex_sends_no_token_to_another_address(login, run, server, monkeypatch):
    monkeypatch.delenv("GOOGLE_VERTEX_BASE_URL")
    await run(DONE[GEMINI], model=f"vertex/{GEMINI}", base_url=server.url)
    assert (server.grants, server.seen[0][1]["authorization"]) == ([], None)


def test_vertex_has_a_host_for_each_location(login, monkeypatch):
    monkeypatch.delenv("GOOGLE_VERTEX_BASE_URL")
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", "europe-west4")
    url = find_vertex(route(f"vertex/{GEMINI}", None), Auth(), {}, keyed=False).url
    assert url == "https://europe-west4-aiplatform.googleapis.com/v1/projects/made-up/locations/europe-west4"


async def test_vertex_explains_each_missing_thing(login, run, server, monkeypatch):
    options = {"model": f"vertex/{GEMINI}", "auth": {"send_login_to": [server.url]}}

    async def refused(message):
        with pytest.raises(ConfigError, match=message):
            await run(**options)

    server.token = 400, {"error": "invalid_grant"}
    assert (await run(**options)).error.code == "auth"
    for text in ("{", '{"type": "external_account"}'):
        login.write_text(text)
        await refused("not a readable service account key")
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
    await refused("Set GOOGLE_APPLICATION_CREDENTIALS")
    monkeypatch.delenv("GOOGLE_CLOUD_PROJECT")
    await refused("Set GOOGLE_CLOUD_PROJECT")
    assert not server.seen


async def test_an_earlier_levels_denial_refuses_google_search(scripted_model):
    adapter = NativeAgent(
        model="gemini-3-pro-preview", api_key="made-up", vendor=SEARCH, tools={"deny": ["WebSearch"]}
    )
    with pytest.raises(ConfigError, match="switched off"):
        await create_agent(adapter).run("Search.", network=True, tools={"deny": ["Bash"]})
