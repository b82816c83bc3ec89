"""The docs' code runs and prints what they show, and their links lead somewhere.

A page's `python` blocks run as one script. A `py` block stands alone: in troubleshooting.md, it is a mistake.
"""

import importlib.util
import os
import re

import pytest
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
    "layouts": 3,
    "jit": 2,
    "collectives": 3,
    "gradients": 2,
    "training": 3,
    "files": 2,
    "profiling": 2,
}

TUTORIAL = "docs/tutorial.md"


def mistakes():
    """Return each mistake on the troubleshooting page, with its ranks and the error that the page shows."""
    found = []
    for section in PAGES["docs/troubleshooting.md"].split("\n## "):
        ranks = 2 if section.startswith("Mistakes on several ranks") else None
        for title, code, error in re.findall(r"### (.*?)\n\n```py\n(.*?)```\n\n```text\n(.*?)```", section, re.DOTALL):
            marks = [pytest.mark.timed] if "timeout=" in code else []
            found.append(pytest.param(code, ranks, error, id=title, marks=marks))
    assert len(found) == PAGES["docs/troubleshooting.md"].count("```py\n")
    return found


def unwrapped(text):
    """Return text on one line, without the times that a run measures."""
    return re.sub(r"waited [\d.]+ s", "waited", " ".join(text.split()))


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCKS[page] and (LONG or page != TUTORIAL)])
def test_the_code_runs(page, tmp_path, monkeypatch):
    blocks = [x for x in BLOCKS[page] if "import torch" not in x or importlib.util.find_spec("torch")]
    (path := tmp_path / "page.py").write_text("\n".join(blocks))
    monkeypatch.chdir(tmp_path)
    for ranks in [None, 2, 3, 4] if LONG else [RANKS.get(os.path.basename(page)[:-3])]:
        run([path], ranks)


def test_the_readme_prints_what_it_shows(tmp_path):
    (path := tmp_path / "first.py").write_text(BLOCKS["README.md"][0])
    shown = re.findall(r"^\$ (?:mpiexec -n (\d) )?python first.py\n(.*\n)", PAGES["README.md"], re.MULTILINE)
    assert len(shown) == 2
    for ranks, output in shown:
        assert run([path], int(ranks) if ranks else None).stdout == output


def test_the_tutorial_prints_what_it_shows(tmp_path):
    (path := tmp_path / "tour.py").write_text("\n".join(BLOCKS[TUTORIAL]))
    shown = "".join(re.findall(r"```text\n(.*?)```", PAGES[TUTORIAL], re.DOTALL))
    assert run([path], 2, {"PYTHONIOENCODING": "utf-8"}).stdout == shown


@pytest.mark.parametrize("row", [0, 1])
def test_the_tutorials_mistakes_give_the_errors_that_it_promises(row, tmp_path):
    so_far = PAGES[TUTORIAL].partition("## 5.")[0]
    old, new, error, text = re.findall(r"^\| `(.*)` \| `(.*)` \| `(\w+)`: (.*) \|$", so_far, re.MULTILINE)[row]
    code = "\n".join(re.findall(r"```python\n(.*?)```", so_far, re.DOTALL))
    assert code.count(old) == 1
    (path := tmp_path / "tour.py").write_text(code.replace(old, new))
    result = run([path], 2, check=False, timeout=60)
    assert result.returncode and re.search(rf"{error}: .* tour\.py:\d+.*{text}", result.stderr), result.stderr


@pytest.mark.parametrize(("code", "ranks", "error"), mistakes())
def test_each_mistake_gives_the_error_that_is_shown(code, ranks, error, tmp_path):
    (path := tmp_path / "job.py").write_text(code)
    start = "import runpy, sys, numpy as np, nkern as nk; runpy.run_path(sys.argv[1], {'np': np, 'nk': nk})"
    result = run(["-c", start, path], ranks, check=False, timeout=60)
    assert result.returncode and unwrapped(error) in unwrapped(result.stderr), result.stderr


def test_the_table_of_op_types_is_current():
    # In a new process, since ops that other tests define are op types too.
    run([ROOT / "tests/support/op_types_table.py", "--check"])


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([\w./]*)(?:#([\w-]+))?\)", text):
            path = (ROOT / page).parent / target if target else ROOT / page
            assert path.exists(), f"{page} links to {target}"
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
            assert not anchor or anchor in anchors, f"{page} links to {target}#{anchor}"
    assert all(f"({page})" in PAGES["README.md"] for page in PAGES if page != "README.md")
