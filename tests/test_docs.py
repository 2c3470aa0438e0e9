import inspect
import re
from pathlib import Path

import pytest

import depthguard as dg

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"])
PAGE = (ROOT / "docs/reference.md").read_text("utf-8").partition("## Python API")[2]


def test_the_page_lists_exactly_the_public_names():
    assert sorted(re.findall(r"^### (.+)", PAGE, re.MULTILINE)) == sorted(dg.__all__)


@pytest.mark.parametrize("name", [name for name in dg.__all__ if not name.startswith("Depthguard")])
def test_the_page_gives_the_real_parameters(name):
    (written,) = re.findall(rf"^`{name}\((.*)\)`$", PAGE, re.MULTILINE)
    documented = [item.partition("=")[0] for item in written.split(", ") if item not in ("*", "")]
    assert documented == list(inspect.signature(getattr(dg, name)).parameters)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_one_place(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
    assert links

    for path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchors(target).count(anchor) == 1, f"{path}#{anchor}"
