"""The examples in the docs run or compile as they stand, and the links lead somewhere."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def blocks_of(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def examples(page):
    """The page's code blocks from the first that imports something. Those before are signatures."""
    blocks = blocks_of(page, "python")
    while blocks and "import " not in blocks[0]:
        del blocks[0]
    return blocks


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page):
    names = {}
    for block in examples(page):
        exec(compile(block, page.name, "exec"), names)
    if "lse" in names:
        assert names["out"].shape[:-1] == names["lse"].shape


def test_cpp_examples_compile():
    """As one file, for speed: the includes first, then a namespace for each page."""
    source = "".join(
        f"namespace page{number} {{\n{''.join(blocks_of(page, 'cpp'))}}}\n"
        for number, page in enumerate(PAGES)
    )
    includes = re.findall(r"^#include .*\n", source, re.MULTILINE)
    assert includes
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", "-x", "c++"]
    text = "".join(includes) + source
    subprocess.run([*compiler, f"-I{ROOT / 'include'}", "-"], input=text, text=True, check=True)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"
