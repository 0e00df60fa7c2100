"""A client of Tavily's search API."""

import asyncio
import os

import httpx2
from pydantic import BaseModel, ValidationError

from code_agent.tools.builtin.declare import Refusal

TIMEOUT_S = 30


class _Hit(BaseModel):
    url: str
    title: str | None = None
    content: str | None = None


class _Answer(BaseModel):
    results: list[_Hit]


async def search(query: str, key: str) -> str:
    address = (os.environ.get("TAVILY_BASE_URL") or "https://api.tavily.com").rstrip("/") + "/search"
    try:
        # Making a client loads certificates and imports its transport.
        client = await asyncio.to_thread(httpx2.AsyncClient, timeout=None)
        async with asyncio.timeout(TIMEOUT_S), client:
            response = await client.post(
                address, json={"query": query, "max_results": 8}, headers={"Authorization": f"Bearer {key}"}
            )
    except TimeoutError as error:
        raise Refusal(f"Tavily did not answer within {TIMEOUT_S} s; try again.") from error
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise Refusal(f"Cannot reach Tavily: {str(error).replace(key, '[key]') or repr(error)}") from error
    if not response.is_success:
        raise Refusal(f"Tavily answered {response.status_code}: {response.text.replace(key, '[key]')[:500]}")
    try:
        hits = _Answer.model_validate_json(response.content).results
    except ValidationError as error:
        raise Refusal("Tavily's answer is not a list of results; check TAVILY_BASE_URL.") from error
    found = (f"{hit.title or 'Untitled'}\n{hit.url}\n{(hit.content or '')[:2000]}" for hit in hits)
    return "\n\n".join(found) or "No results."
