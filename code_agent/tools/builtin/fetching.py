"""Downloads a page from a public address."""

import asyncio
import socket
import time
from contextlib import aclosing
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import httpx2

from code_agent.tools.builtin.declare import Refusal
from code_agent.tools.builtin.pages import Page, convert
from code_agent.tools.tool import ToolContext

MAX_BYTES = 5 * 2**20
MAX_REDIRECTS = 10
TIMEOUT_S: float = 30
CACHED_PAGES = 8
CACHED_S = 15 * 60

_HEADERS = {"User-Agent": "code-agent", "Accept": "text/markdown, text/html;q=0.9, */*;q=0.8"}
_NAT64 = ip_network("64:ff9b::/96")
_IPV6_UNICAST = ip_network("2000::/3")
# Python calls these global, in some versions or in all. The last is Azure's host endpoint.
_SPECIAL = [ip_network(each) for each in ("192.0.0.0/24", "2001::/23", "168.63.129.16/32")]


def is_public(address: str) -> bool:
    """Whether an IP address is on the open internet. One that wraps an IPv4 address is judged by that."""
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        inner = IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        if inner is not None:
            return is_public(str(inner))
        if ip not in _IPV6_UNICAST:
            return False
    return ip.is_global and not ip.is_multicast and not any(ip in network for network in _SPECIAL)


async def fetch(url: str, context: ToolContext) -> Page:
    """The page at `url`, from the task's cache if it is fresh there."""
    cache: dict[str, tuple[float, Page]] = context.state.setdefault(__name__, {})
    if url in cache and time.monotonic() < cache[url][0]:
        return cache[url][1]
    try:
        async with asyncio.timeout(TIMEOUT_S):
            response, body, final, public = await _follow(httpx2.URL(url), context.private_addresses)
    except TimeoutError as error:
        raise Refusal(f"{url} did not arrive within {TIMEOUT_S:g} s.") from error
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, UnicodeError) as error:
        raise Refusal(f"Cannot fetch {url}: {str(error) or type(error).__name__}") from error
    if not response.is_success:
        said = body[:500].decode(errors="replace")
        raise Refusal(f"{final} answered {response.status_code} {response.reason_phrase}.\n{said}".strip())
    kind = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    page = await asyncio.to_thread(
        convert, str(final), body, kind, response.encoding or "utf-8", len(body) > MAX_BYTES
    )
    if public:  # a local server is likely the very thing that the task is changing
        cache.pop(url, None)
        cache[url] = time.monotonic() + CACHED_S, page
        if len(cache) > CACHED_PAGES:
            del cache[next(iter(cache))]
    return page


async def _follow(url: httpx2.URL, private: bool) -> tuple[httpx2.Response, bytes, httpx2.URL, bool]:
    """The last response, its body and URL, and whether every host on the way was public."""
    all_public = True
    for _ in range(MAX_REDIRECTS + 1):
        if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
            raise Refusal(f'"{url}" is not a URL that can be fetched; give a whole http or https URL.')
        found = await asyncio.get_running_loop().getaddrinfo(url.raw_host, None, type=socket.SOCK_STREAM)
        addresses = list(dict.fromkeys(str(each[4][0]) for each in found))
        if not all(map(is_public, addresses)):
            if not private:
                raise Refusal(f"{url.host} is a private address, which this task may not fetch from.")
            all_public = False
        response, body = await _get(url, addresses)
        if not response.has_redirect_location:
            return response, body, url, all_public
        url = url.join(response.headers["location"])
    raise Refusal(f"Gave up at {url} after {MAX_REDIRECTS} redirects.")


async def _get(url: httpx2.URL, addresses: list[str]) -> tuple[httpx2.Response, bytes]:
    """Ask the addresses that were checked, never the name: a second look-up could give another answer."""
    address, *others = addresses
    # With a transport of its own a client ignores proxies. Making one loads certificates, which is slow.
    transport = await asyncio.to_thread(httpx2.AsyncHTTPTransport)
    try:
        async with (
            httpx2.AsyncClient(transport=transport, timeout=httpx2.Timeout(None, connect=8)) as client,
            client.stream(
                "GET",
                url.copy_with(host=address),
                headers={**_HEADERS, "Host": url.netloc.decode()},
                extensions={"sni_hostname": url.raw_host.decode()},
            ) as response,
        ):
            body = bytearray()
            async with aclosing(response.aiter_bytes()) as chunks:
                async for chunk in chunks:
                    body += chunk
                    if len(body) > MAX_BYTES:
                        break
            return response, bytes(body[: MAX_BYTES + 1])
    except (httpx2.ConnectError, httpx2.ConnectTimeout):
        if not others:
            raise
    return await _get(url, others)
