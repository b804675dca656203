"""The docs' links and plots. test_repository.py runs their examples."""

import re
import runpy
from pathlib import Path

import pytest
from PIL import Image

REPO = Path(__file__).parents[2]
PAGES = sorted([REPO / "README.md", *REPO.glob("docs/*.md"), *REPO.glob("[!.]*/README.md")])
plots = runpy.run_path(str(REPO / "docs/plots.py"))


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    names = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in re.findall(r"(?m)^#+ (.*)", prose(page))]
    return {name + (f"-{before}" if (before := names[:i].count(name)) else "") for i, name in enumerate(names)}


def test_every_link_leads_somewhere():
    pattern = r"\]\((?!https:)([^#)]*)#?([^)]*)\)(?!`)"
    links = [(page, *link) for page in PAGES for link in re.findall(pattern, prose(page))]
    assert links
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{page}: {path}#{anchor}"


@pytest.mark.parametrize("plot", [*plots["PLOTS"], plots["CONTEXT"]])
def test_a_plot_shows_todays_table(plot):
    with Image.open(REPO / f"docs/plots/{plot}.png") as picture:
        assert picture.info["checksum"] == plots["checksum"](plots["figures"](plot)), "run docs/plots.py"


def test_a_plot_divides_the_first_columns_of_their_titles(tmp_path, monkeypatch):
    table = [
        "| Workload | Clock | natten | Flex | Full SDPA | Flex |",
        "|---|---|--:|--:|--:|--:|",
        "| `a` | device | 500 | 1,000 | 250 by name | 7 |",
        "| `a` | call | 2.0 |  | 3.0 | 7 |",
    ]
    (tmp_path / "page.md").write_text("\n".join(["", "## natten", "", *table, "", "| Another | table |"]))
    monkeypatch.setitem(plots["ratios"].__globals__, "PAGE", tmp_path / "page.md")
    assert plots["ratios"]("natten") == {"a": {"Flex": 2, "Full SDPA": 0.5}, "a, eager call": {"Full SDPA": 1.5}}
