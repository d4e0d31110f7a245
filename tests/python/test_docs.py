"""The Python examples in the docs run as they stand."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def examples(page):
    """The page's code blocks from the first that imports something. Those before are signatures."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    while blocks and "import " not in blocks[0]:
        del blocks[0]
    return blocks


PAGES = [
    page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]) if examples(page)
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page):
    names = {}
    for block in examples(page):
        exec(compile(block, page.name, "exec"), names)
    if "lse" in names:
        assert names["out"].shape[:-1] == names["lse"].shape
