"""An extension of mkdocstrings that turns the package's docstrings into Markdown.

They follow numpydoc's layout, but use prose where its parser expects types.
"""

import inspect
import re
from typing import Any

import griffe

from gbtrees.estimators.parameters import DESCRIPTION

SHARED = "\n\nIt also takes the [parameters of every estimator](parameters.md#every-estimator)."


def as_definitions(listing: str) -> str:
    """Turn lines of ``name : values``, with meanings indented below, into a definition list."""
    entries = []
    for entry in re.split(r"\n+(?=\S)", listing):
        head, _, meaning = entry.partition("\n")
        names, _, values = head.partition(" : ")
        parts = [values and f"*{values}*.", " ".join(meaning.split())]
        entries.append(f"`{names}`\n:   " + " ".join(filter(None, parts)))
    return "\n\n".join(entries)


def as_markdown(docstring: str) -> str:
    own = inspect.cleandoc(docstring.replace(DESCRIPTION, ""))
    summary, *sections = re.split(r"\n\n(\w+)\n-{3,}\n", own)
    parts = [summary]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title in ("Parameters", "Attributes"):
            body = as_definitions(body)
        elif title == "Examples":
            body = f"```pycon\n{body}\n```"
        parts += [f"**{title}**", body]
    text = re.sub(r"docs/(\w+\.md)", r"[\1](\1)", "\n\n".join(parts))
    return text + (SHARED if DESCRIPTION in docstring else "")


class AsMarkdown(griffe.Extension):
    def on_object(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.is_class and "__doc__" in obj.members:  # it is put together when the class is made
            obj.docstring = griffe.Docstring(
                as_markdown(griffe.dynamic_import(obj.path).__doc__), parent=obj
            )
        elif obj.docstring:
            obj.docstring.value = as_markdown(obj.docstring.value)
