"""Turns a download into text, and picks what to show of a long one."""

import io
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urljoin

from bs4 import BeautifulSoup
from markdownify import MarkdownConverter

from code_agent.images import Image, media_type
from code_agent.tools.builtin.declare import Refusal
from code_agent.tools.builtin.reading import pdf_text

MAX_SHOWN = 40_000

# Up to 1,500 characters that end at a heading, else a paragraph, else a line.
_PASSAGE = re.compile(r".{200,1500}?\n\n(?=#)|.{1,1500}\Z|.{500,1500}\n\n|.{500,1500}\n|.{1,1500}", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Page:
    url: str
    text: str
    images: Sequence[Image] = ()


def convert(url: str, body: bytes, kind: str, encoding: str, cut: bool) -> Page:
    """What the model can read of a body of the media type `kind`, which was `cut` if it was too large."""
    picture, pdf = media_type(body), body.startswith(b"%PDF-")
    if cut and (picture or pdf):
        raise Refusal(f"{url} is too large to fetch; download it with a command.")
    if picture:
        return Page(url, "An image.", [Image(body)])
    if pdf:
        return Page(url, pdf_text(io.BytesIO(body)))
    text = body.decode(encoding, "replace")
    if "\0" in text[:8000]:
        raise Refusal(f"{url} is not text ({kind or 'of no stated type'}); download it with a command.")
    if kind in ("text/html", "application/xhtml+xml") and "<" in text:
        text = _markdown(text, url)
    return Page(url, text + ("\n\n(The rest was too large to fetch.)" if cut else ""))


def _markdown(html: str, url: str) -> str:
    soup = BeautifulSoup(html, "html.parser")
    for tag in soup(["script", "style", "template", "svg"]):
        tag.extract()
    for name, attribute in (("a", "href"), ("img", "src")):
        for tag in soup(name):
            if isinstance(target := tag.attrs.pop(attribute, None), str) and not target.startswith("data:"):
                with suppress(ValueError):
                    tag[attribute] = urljoin(url, target)
    try:
        return MarkdownConverter(heading_style="ATX", escape_underscores=False).convert_soup(soup).strip()
    except RecursionError:  # tags that are never closed nest without end
        return soup.get_text("\n", strip=True)


def excerpt(text: str, prompt: str, offset: int) -> str:
    """All of a short text. Of a long one, the passages that bear on `prompt`, or those from `offset`."""
    if prompt and not offset and len(text) > MAX_SHOWN and (ranked := _ranked(text, prompt)):
        shown = [f"(The page has {len(text)} characters. The most relevant passages come first.)"]
        room = MAX_SHOWN
        for passage in ranked:
            shown.append(f"(At offset={passage.start()}:)\n{passage[0].strip()}")
            if (room := room - len(shown[-1])) < 0:
                break
        return "\n\n".join(shown)
    if offset and offset >= len(text):
        raise Refusal(f"The page has only {len(text)} characters; use a smaller offset.")
    stop = offset + MAX_SHOWN
    return text[offset:stop] + (
        f"\n\n(There is more; continue with offset={stop}.)" if stop < len(text) else ""
    )


def _ranked(text: str, prompt: str) -> list[re.Match[str]]:
    """The passages by the words that they share with `prompt`, rare ones counting most; none if none does."""
    wanted = set(re.findall(r"\w+", prompt.casefold()))
    passages = list(_PASSAGE.finditer(text))
    shared = [wanted.intersection(re.findall(r"\w+", each[0].casefold())) for each in passages]
    spread = Counter(word for words in shared for word in words)
    scores = [math.fsum(math.log((len(passages) + 1) / spread[word]) for word in words) for words in shared]
    order = sorted(range(len(passages)), key=lambda number: -scores[number])
    return [passages[number] for number in order] if spread else []
