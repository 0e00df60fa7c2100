import gzip
import json
import os
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from code_agent.tools.builtin import WebFetch, WebSearch, fetching

LOCAL = {"private_addresses": True}
HTML = {"Content-Type": "text/html"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.path, self.headers, sent))
        if self.path == "/stall":
            self.server.closing.wait()
            return
        status, headers, body = self.server.pages.get(self.path, (404, {}, b"No such page"))
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    for name in [each for each in os.environ if each.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.closing = [], threading.Event()
        server.pages = {"/": (200, {}, b"home"), "/moved": (302, {"Location": "/"}, b"")}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def public(monkeypatch):
    monkeypatch.setattr(fetching, "is_public", lambda address: True)


def test_which_addresses_are_public():
    private = """0.0.0.0 127.0.0.1 10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 192.0.0.100
        224.0.0.1 255.255.255.255 :: ::1 fe80::1%eth0 fd00::1 fec0::1 ff02::1 ::ffff:127.0.0.1 ::127.0.0.1
        64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1:: 2001::1"""
    assert [each for each in private.split() if fetching.is_public(each)] == []
    assert all(map(fetching.is_public, ["8.8.8.8", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::8.8.8.8"]))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
async def test_loopback_is_refused_however_it_is_spelt(call, site, host):
    output = await call(WebFetch, url=f"http://{host}:{site.server_port}/")
    assert output.is_error
    assert "private address" in output.text
    assert site.requests == []


async def test_each_redirect_is_checked(call, site, monkeypatch):
    verdicts = iter([True, False])
    monkeypatch.setattr(fetching, "is_public", lambda address: next(verdicts))
    assert "private address" in (await call(WebFetch, url=f"{site.url}/moved")).text
    assert [path for path, _, _ in site.requests] == ["/moved"]


async def test_a_name_is_looked_up_once(call, site, public, monkeypatch):
    real, asked = socket.getaddrinfo, []

    def look_up(host, *rest, **options):
        asked.append(host)
        return real("127.0.0.1", *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    assert (await call(WebFetch, url=f"http://docs.test:{site.server_port}/")).text.endswith("home")
    assert asked == [b"docs.test"]
    assert site.requests[0][1]["Host"] == f"docs.test:{site.server_port}"


async def test_html_becomes_markdown(call, site):
    html = b"<script>x()</script><h1>Caf\xe9</h1><p>See <a href='../b'>b_c</a></p><pre>a = 1</pre>"
    site.pages["/a/"] = 200, {"Content-Type": "text/html; charset=latin-1"}, html
    site.pages["/a"] = 301, {"Location": "a/"}, b""
    output = await call(WebFetch, LOCAL, url=f"{site.url}/a")
    assert output.text == f"{site.url}/a/\n\n# Café\n\nSee [b_c]({site.url}/b)\n\n```\na = 1\n```"


async def test_other_kinds_of_content(call, site, png, pdf):
    site.pages |= {
        "/png": (200, {}, png),
        "/pdf": (200, {}, pdf),
        "/deep": (200, HTML, b"<div>" * 2000 + b"end"),
    }
    assert (await call(WebFetch, LOCAL, url=f"{site.url}/png")).images[0].data == png
    assert "Text 2" in (await call(WebFetch, LOCAL, url=f"{site.url}/pdf")).text
    assert (await call(WebFetch, LOCAL, url=f"{site.url}/deep")).text.endswith("end")


async def test_a_long_page_gives_the_relevant_passage_first(call, site):
    filler = "The weather is mild and the day is long.\n\n" * 3000
    site.pages["/"] = 200, {}, f"{filler}## Retries\n\nThe retry limit is 7.\n\n{filler}".encode()
    plain = (await call(WebFetch, LOCAL, url=site.url)).text
    assert "limit is 7" not in plain
    assert plain.endswith("offset=40000.)")
    asked = (await call(WebFetch, LOCAL, url=site.url, prompt="What is the retry limit?")).text
    assert "limit is 7" in asked[:2000]
    assert len(asked) < 43_000
    assert "\n\n## Retries" in (await call(WebFetch, LOCAL, url=site.url, offset=len(filler))).text[:60]


async def test_the_size_limit_counts_unpacked_bytes(call, site):
    site.pages["/"] = 200, {"Content-Encoding": "gzip"}, gzip.compress(b"x" * 3 * fetching.MAX_BYTES)
    output = await call(WebFetch, LOCAL, url=site.url, offset=fetching.MAX_BYTES)
    assert output.text.endswith("\nx\n\n(The rest was too large to fetch.)")


async def test_public_pages_are_cached_within_a_bound(call, site, public, monkeypatch):
    monkeypatch.setattr(fetching, "CACHED_PAGES", 1)
    for path in ("/", "/", "/moved", "/"):
        await call(WebFetch, url=site.url + path)
    assert [path for path, _, _ in site.requests] == ["/", "/moved", "/", "/"]


async def test_local_pages_are_never_cached(call, site):
    await call(WebFetch, LOCAL, url=site.url)
    site.pages["/"] = 200, {}, b"changed"
    assert (await call(WebFetch, LOCAL, url=site.url)).text.endswith("changed")


async def test_a_stalled_server(call, site, monkeypatch):
    monkeypatch.setattr(fetching, "TIMEOUT_S", 0.3)
    assert "within 0.3 s" in (await call(WebFetch, LOCAL, url=f"{site.url}/stall")).text


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("{}/absent", "404 Not Found.\nNo such page"),
        ("{}/loop", "after 10 redirects"),
        ("{}/file", "http or https"),
        ("{}/binary", "is not text"),
        ("page.html", "http or https"),
        ("http://[", "Cannot fetch"),
    ],
)
async def test_what_cannot_be_fetched(call, site, url, said):
    site.pages["/loop"] = 302, {"Location": "/loop"}, b""
    site.pages["/file"] = 302, {"Location": "file:///absent"}, b""
    site.pages["/binary"] = 200, {}, b"\0\1"
    output = await call(WebFetch, LOCAL, url=url.format(site.url))
    assert output.is_error
    assert said in output.text


async def test_web_search(call, site, monkeypatch):
    monkeypatch.setenv("TAVILY_BASE_URL", site.url)
    monkeypatch.delenv("TAVILY_API_KEY", raising=False)
    assert "needs TAVILY_API_KEY" in (await call(WebSearch, query="q")).text
    monkeypatch.setenv("TAVILY_API_KEY", "tvly-made-up")
    hit = {"title": "T", "url": "https://docs.test/", "content": "C", "score": 0.9}
    site.pages["/search"] = 200, {}, json.dumps({"query": "q", "results": [hit]}).encode()
    assert (await call(WebSearch, query="q")).text == "T\nhttps://docs.test/\nC"
    ((_, headers, body),) = site.requests
    assert (headers["Authorization"], json.loads(body)["query"]) == ("Bearer tvly-made-up", "q")
    site.pages["/search"] = 401, {}, b'{"detail": {"error": "Bad key tvly-made-up"}}'
    output = await call(WebSearch, query="q")
    assert (output.text, output.is_error) == (
        'Tavily answered 401: {"detail": {"error": "Bad key [key]"}}',
        True,
    )
