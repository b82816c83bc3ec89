"""The docs' code runs, their links lead somewhere, and the public names are those that are listed."""

import importlib.util
import os
import re

import pytest
import reference_page
from launch import ROOT, run
from layouts import LONG

PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}
BLOCKS = {page: re.findall(r"```python\n(.*?)```", text, re.DOTALL) for page, text in PAGES.items()}
# In the quick run, the other pages run in one process.
RANKS = {
    "README": 2,
    "tutorial": 2,
    "layouts": 3,
    "jit": 2,
    "collectives": 3,
    "gradients": 2,
    "files": 2,
    "profiling": 2,
}


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCKS[page]])
def test_the_code_runs(page, tmp_path, monkeypatch):
    blocks = [x for x in BLOCKS[page] if "import torch" not in x or importlib.util.find_spec("torch")]
    (path := tmp_path / "page.py").write_text("\n".join(blocks))
    monkeypatch.chdir(tmp_path)
    for ranks in [None, 2, 3, 4] if LONG else [RANKS.get(os.path.basename(page)[:-3])]:
        run([path], ranks)


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([\w./]*)(?:#([\w-]+))?\)", text):
            path = (ROOT / page).parent / target if target else ROOT / page
            assert path.exists(), f"{page} links to {target}"
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
            assert not anchor or anchor in anchors, f"{page} links to {target}#{anchor}"
    assert all(f"({page})" in PAGES["README.md"] for page in PAGES if page != "README.md")


def test_the_public_names_and_signatures_are_pinned():
    """A released name or parameter is kept for good, so a line of that file may only be added to."""
    assert reference_page.names().splitlines() == reference_page.NAMES.read_text().splitlines()


def test_the_reference_is_current_and_whole():
    assert reference_page.page() == reference_page.PAGE.read_text(), "Run python tests/support/reference_page.py."
    assert not [name for _, _, found in reference_page.entries() for name, text, doc, _ in found if text and not doc]
