"""Draw the manual's pictures from its own examples: ``python docs/draw_pictures.py``.

A picture in pictures/ shows the last figure that the examples above it on its page have made.
"""

import contextlib
import re
import tempfile
from pathlib import Path
from typing import Any

from matplotlib import pyplot as plt

DOCS = Path(__file__).resolve().parent
EXAMPLE_OR_PICTURE = re.compile(r"```python\n(.*?)```|\]\((pictures/\w+\.png)\)", re.DOTALL)


def draw(page: Path) -> None:
    """Run a page's examples up to its last picture, and save each picture on the way."""
    steps = EXAMPLE_OR_PICTURE.findall(page.read_text(encoding="utf-8"))
    while steps and not steps[-1][1]:
        steps.pop()
    names: dict[str, Any] = {}
    for example, picture in steps:
        if example:
            exec(example, names)
        else:
            plt.savefig(DOCS / picture, dpi=90, bbox_inches="tight")
            plt.close("all")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for page in sorted(DOCS.glob("*.md")):
            draw(page)
