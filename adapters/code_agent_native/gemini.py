"""Gemini's generateContent, on the Gemini API and on Vertex AI."""

import asyncio
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import quote

import httpx2

from code_agent.adapter import ConfigError, UnsupportedError, load
from code_agent_native.accounts import Account
from code_agent_native.encoding import Body, is_reply, split_url
from code_agent_native.failures import Failure
from code_agent_native.reply import Json, Reply, arguments_text
from code_agent_native.tuning import Tuning
from code_agent_native.wire import WireModel, blocks, kept, present, text_of

UNSIGNED = "skip_thought_signature_validator"
"""Google's stand-in signature for a call that another model made."""

_OLDER = re.compile(r"gemini-[12]\b")
_BUDGETS = {"off": 0, "low": 1024, "medium": 8192, "high": 24_576}
_FILTERS = ("SAFETY", "RECITATION", "LANGUAGE", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR")


class GeminiModel(WireModel):
    history_field = "contents"

    @classmethod
    def prepare(cls, account: Account, tuning: Tuning) -> None:
        if tuning.google_search and _OLDER.match(account.route.model):
            raise UnsupportedError(
                f"{account.route.model} cannot use Google Search together with tools; use Gemini 3 or later."
            )
        if account.vertex and account.vertex.file:
            try:
                login = load("code_agent_native.google_login")
            except ImportError as error:
                raise ConfigError(
                    'Vertex AI needs google-auth; run: pip install "code-agent-sdk[vertex]"'
                ) from error
            login.load(account.vertex.file)

    async def send(self, body: Body) -> httpx2.Response:
        vertex, key = self.account.vertex, self.account.api_key
        headers = {"x-goog-api-key": key} if key else {}
        if vertex and vertex.file:
            from code_agent_native.google_login import authorize

            headers = await asyncio.to_thread(authorize, vertex.file)
            self.secret = headers["authorization"].removeprefix("Bearer ")
        root = f"{vertex.url}/publishers/google" if vertex else self.route.base_url
        name = quote(self.name.removeprefix("models/"), safe="@")
        url = f"{root}/models/{name}:streamGenerateContent?alt=sse"
        return await self.post(url, headers, body)

    def request(self, instructions: str, tools: Sequence[Json]) -> Json:
        # `parameters` takes only a part of JSON Schema.
        functions = [
            {
                "name": tool["name"],
                "description": tool["description"],
                "parametersJsonSchema": tool["parameters"],
            }
            for tool in tools
        ]
        offered: list[Json] = [{"functionDeclarations": functions}] if functions else []
        search = self.tuning.google_search and bool(tools)
        config = {
            "temperature": self.tuning.temperature,
            "maxOutputTokens": self.tuning.max_output_tokens,
            "thinkingConfig": self._thinking(),
        }
        return {
            "systemInstruction": {"parts": [{"text": instructions}]} if instructions else None,
            "tools": [*offered, {"googleSearch": {}}] if search else offered or None,
            "toolConfig": {"includeServerSideToolInvocations": True} if search else None,
            "generationConfig": present(config),
        }

    def _thinking(self) -> Json | None:
        level = self.tuning.reasoning
        if level is None:
            return None
        if _OLDER.match(self.name):
            return {"thinkingBudget": _BUDGETS[level], "includeThoughts": level != "off"}
        return {
            "thinkingLevel": "MINIMAL" if level == "off" else level.upper(),
            "includeThoughts": level != "off",
        }

    def messages(self, turn: Sequence[Json], before: Sequence[Json]) -> Iterable[Json]:
        if is_reply(turn[0]):
            parts = [part for item in turn for part in _reply_parts(item)]
            # Gemini 3 refuses a step whose first call has no signature.
            if (first := next((each for each in parts if "functionCall" in each), None)) and not _OLDER.match(
                self.name
            ):
                first.setdefault("thoughtSignature", UNSIGNED)
            return [{"role": "model", "parts": parts}] if parts else []
        calls = {item["call_id"]: item for item in before if "call_id" in item}
        answers: list[Json] = []
        others: list[Json] = []
        for item in turn:
            if "call_id" in item:
                answer = _naming(calls[item["call_id"]]) | {"response": {"output": text_of(item["output"])}}
                answers.append({"functionResponse": answer})
                others += [_part(block) for block in blocks(item["output"]) if block["type"] == "input_image"]
            else:
                others += map(_part, blocks(item["content"]))
        # The answers to a step's calls must be a content of their own, with one part for each call.
        return [{"role": "user", "parts": parts} for parts in (answers, others) if parts]

    def receive(self, event: Json, reply: Reply) -> None:
        if (usage := event.get("usageMetadata") or {}).get("promptTokenCount"):
            reply.count(
                usage["promptTokenCount"] + usage.get("toolUsePromptTokenCount", 0),
                usage.get("cachedContentTokenCount", 0),
                usage.get("candidatesTokenCount", 0) + usage.get("thoughtsTokenCount", 0),
            )
        if event.get("error"):
            raise Failure(event)
        if (event.get("promptFeedback") or {}).get("blockReason"):
            reply.ending = "filtered"
        for candidate in (event.get("candidates") or ())[:1]:
            for part in (candidate.get("content") or {}).get("parts") or ():
                _receive_part(part, reply)
            _report_search(candidate.get("groundingMetadata") or {}, reply)
            if reason := candidate.get("finishReason"):
                _finish(reason, candidate.get("finishMessage") or "", reply)


def _naming(call: Json) -> Json:
    """An id goes back only if it was Gemini's own."""
    return present({"id": kept(call).get("gemini", {}).get("id"), "name": call["name"]})


def _reply_parts(item: Json) -> Iterator[Json]:
    own = kept(item).get("gemini", {})
    signed = present({"thoughtSignature": own.get("signature")})
    if item.get("type") == "function_call":
        yield {"functionCall": _naming(item) | {"args": json.loads(item["arguments"] or "{}")}, **signed}
    elif "part" in own:
        yield own["part"]
    elif item.get("type") == "reasoning":
        if signed:
            yield {"text": text_of(item["summary"]), "thought": True, **signed}
    elif text := text_of(item.get("content") or ""):
        yield {"text": text, **signed}


def _part(block: Json) -> Json:
    if block["type"] != "input_image":
        return {"text": block["text"]}
    media_type, data = split_url(block["image_url"])
    return {"inlineData": {"mimeType": media_type, "data": data}}


def _receive_part(part: Json, reply: Reply) -> None:
    signature = part.get("thoughtSignature")
    if function := part.get("functionCall"):
        call = reply.call()
        call.call_id, call.name = function.get("id") or "", function.get("name") or ""
        call.pieces.append(arguments_text(function.get("args")))
        call.extra["provider_data"] = {"gemini": present({"id": function.get("id"), "signature": signature})}
        return
    if text := part.get("text"):
        (reply.think if part.get("thought") else reply.say)(text)
    # A text's signature may come in a last, empty part.
    if signature and "text" in part and reply.open:
        reply.open.extra["provider_data"] = {"gemini": {"signature": signature}}
        reply.open = None
    elif signature or part.keys() & {"toolCall", "toolResponse"}:
        reply.open = None
        reply.passage("reasoning").extra["provider_data"] = {"gemini": {"part": part}}
        reply.open = None


def _report_search(grounding: Json, reply: Reply) -> None:
    lines = [f"Searched Google for: {query}\n" for query in grounding.get("webSearchQueries") or ()]
    pages = (chunk["web"] for chunk in grounding.get("groundingChunks") or () if chunk.get("web"))
    lines += [f"Source: {page.get('title', '')} {page.get('uri', '')}\n" for page in pages]
    if lines:
        reply.note("".join(lines))


def _finish(reason: str, message: str, reply: Reply) -> None:
    if reason == "MALFORMED_FUNCTION_CALL":
        reply.malformed(message)
    elif reason in ("STOP", "MAX_TOKENS"):
        reply.ending = "whole" if reason == "STOP" else "length"
    elif reason.removeprefix("IMAGE_") in _FILTERS:
        reply.ending = "filtered"
    elif reason != "FINISH_REASON_UNSPECIFIED":
        status = 400 if reason == "MISSING_THOUGHT_SIGNATURE" else None
        raise Failure(f'the server ended the reply with "{reason}" {message}', status)
