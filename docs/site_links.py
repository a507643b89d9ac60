"""A hook of MkDocs for links to files of the repository that are not part of the site."""

import logging
import re
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parent
LOGGER = logging.getLogger("mkdocs.hooks.site_links")


def on_page_markdown(markdown: str, *, page: Any, **_: Any) -> str:
    """Replace each link out of docs/ by the file's path, and warn if there is no such file."""

    def as_path(link: re.Match[str]) -> str:
        text, path = link.groups()
        if not (DOCS.parent / path).exists():
            LOGGER.warning("%s links to %s, which does not exist.", page.file.src_uri, path)
        return f"{text} (`{path}` in the repository)"

    return re.sub(r"\[([^\]]+)\]\(\.\./([^)#]+)[^)]*\)", as_path, markdown)
