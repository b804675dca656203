"""The docs' links and plots. test_repository.py runs their examples."""

import re
import runpy
from pathlib import Path

import pytest
from PIL import Image

REPO = Path(__file__).parents[2]
KERNELS = sorted(config.parent for config in REPO.glob("*/build.toml"))
KERNEL_PAGES = [page for kernel in KERNELS for page in (kernel / "README.md", *sorted(kernel.glob("docs/*.md")))]
PAGES = [REPO / "README.md", REPO / "CHANGELOG.md", *sorted(REPO.glob("docs/**/*.md")), *KERNEL_PAGES]
plots = runpy.run_path(str(REPO / "docs/plots.py"))


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    names = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in re.findall(r"(?m)^#+ (.*)", prose(page))]
    return {name + (f"-{before}" if (before := names[:i].count(name)) else "") for i, name in enumerate(names)}


def links(page):
    """The file and the anchor of each relative link. The anchor may be empty."""
    found = re.findall(r"\]\((?!https:)([^#)]*)#?([^)]*)\)(?!`)", prose(page))
    return [((page.parent / path if path else page).resolve(), anchor) for path, anchor in found]


def relative_name(path):
    return str(path.relative_to(REPO))


@pytest.mark.parametrize("page", PAGES, ids=relative_name)
def test_every_link_leads_somewhere(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert not broken


def test_every_page_can_be_reached_from_the_readme():
    unvisited = {page.resolve() for page in PAGES}
    queue = [(REPO / "README.md").resolve()]
    for page in queue:
        if page in unvisited:
            unvisited.remove(page)
            queue.extend(target for target, _ in links(page))
    assert not unvisited


@pytest.mark.parametrize("kernel", KERNELS, ids=relative_name)
def test_a_card_has_no_relative_link(kernel):
    """The card is the only page that is uploaded to the Hub."""
    assert not links(kernel / "CARD.md")


@pytest.mark.parametrize("plot", [*plots["PLOTS"], plots["CONTEXT"]])
def test_a_plot_shows_todays_table(plot):
    with Image.open(REPO / f"docs/plots/{plot}.png") as picture:
        assert picture.info["checksum"] == plots["checksum"](plots["figures"](plot)), "run docs/plots.py"


def test_a_plot_divides_the_times_in_the_first_table_of_workloads(tmp_path, monkeypatch):
    lines = [
        "# natten",
        "",
        "| Case | Summary |",
        "",
        "| Workload | Clock | natten | Flex | Full SDPA | Train: Flex |",
        "|---|---|--:|--:|--:|--:|",
        "| `a` | device | 500 | 1,000 | 250 by name | 7 |",
        "| `a` | call | 2.0 |  | 3.0 | 7 |",
        "",
        "| Workload | Another table |",
    ]
    (tmp_path / "natten.md").write_text("\n".join(lines))
    monkeypatch.setitem(plots["ratios"].__globals__, "PAGES", tmp_path)
    assert plots["ratios"]("natten") == {"a": {"Flex": 2, "Full SDPA": 0.5}, "a, eager call": {"Full SDPA": 1.5}}
