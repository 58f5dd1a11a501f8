"""The manual's links lead somewhere, and it names the whole public API."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import paceline

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PROMISED = {
    *("Auc", "BarrierBroken", "Dataset", "Delivery", "Embedding", "EmbeddingBag", "EmbeddingOptimizer"),
    *("InputError", "JobError", "LanguageModel", "Loader", "LocalCluster", "PacelineError", "ParamClient"),
    *("PeerLost", "Perplexity", "Receiver", "Recipe", "Rule", "Run", "Sender", "ShardRestarted"),
    *("ShardUnreachable", "Source", "Status", "TableLost", "Training", "dry_run", "key", "submit"),
    *("F1", "TrainedModel", "load_model"),
}
"""Users' programs import these. Names may be added, and none may go."""


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_has_its_target(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in prose(PAGES[0])] == []


def test_the_public_names_are_those_promised_and_described():
    described = re.findall(
        r"`(\w+)`", "".join(re.findall(r"^\|.*", prose(ROOT / "docs/python.md"), re.MULTILINE))
    )
    assert set(paceline.__all__) == PROMISED == set(described)
    assert [getattr(paceline, name).__name__ for name in paceline.__all__] == paceline.__all__


@pytest.mark.cold
def test_importing_the_package_loads_nothing_heavy():
    loaded = subprocess.check_output(
        [sys.executable, "-c", "import paceline, sys; print(*sys.modules)"], text=True
    )
    assert not {"torch", "numpy", "redis"} & set(loaded.split())
