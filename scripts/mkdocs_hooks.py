"""Handles links from the manual to the repository's other files, such as `../examples/race.py`.

They work on a git host. The built site does not hold those files, so there it shows the path instead.
"""

import logging
import re
from pathlib import Path

log = logging.getLogger("mkdocs.hooks")

ROOT = Path(__file__).parent.parent
LINK_OUT_OF_DOCS = re.compile(r"\[([^\]]+)\]\(\.\./([^)#]+)[^)]*\)")


def on_page_markdown(markdown: str, page, **_) -> str:
    def as_text(link: re.Match[str]) -> str:
        text, path = link.groups()
        if not (ROOT / path).exists():
            log.warning("%s links to ../%s, which does not exist.", page.file.src_uri, path)
        return f"`{path}`" if path.endswith(text.strip("`")) else f"{text} (`{path}`)"

    return LINK_OUT_OF_DOCS.sub(as_text, markdown)
