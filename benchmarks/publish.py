"""Makes one whole run the docs' own: `python benchmarks/publish.py benchmarks/results/run-....json`.

It saves the run, and rewrites what stands between `<!-- figures: NAME -->` and `<!-- end -->` in the README and on the
performance page. A run of `make bench` and one of `make bench PROGRAMS=1` each have their own file and blocks, and
leave the other's as they are. The first also draws the README's chart.
"""

import argparse
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))
import charts
import headlines
import page_tables
import program_tables
import published
from published import PROGRAMS, USUAL, Published
from results import load

ROOT = Path(__file__).parents[1]
CHART = ROOT / "docs/headline.png"
# Each page's blocks, by the mode of the run that fills them.
BLOCKS = {
    ROOT / "README.md": {USUAL: {"claims": headlines.claims}},
    ROOT / "docs/performance.md": {USUAL: page_tables.BLOCKS, PROGRAMS: program_tables.BLOCKS},
}
MARKED = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
MOST_FAULTS_SHOWN = 5


def rewritten(page: Path, run: Published) -> str:
    """Return a page with this run's figures. It must show each of its blocks once."""
    text = page.read_text("utf-8")
    expected = sorted(name for blocks in BLOCKS[page].values() for name in blocks)
    names = sorted(name for _, name, _ in MARKED.findall(text))
    if names != expected:
        raise ValueError(f"{page} must have each of the blocks {expected} once, and has {names}")
    blocks = BLOCKS[page].get(run.mode, {})

    def filled(match: re.Match[str]) -> str:
        opening, name, closing = match.groups()
        return f"{opening}\n{blocks[name](run)}\n\n{closing}" if name in blocks else match[0]

    return MARKED.sub(filled, text)


def publish(path: Path) -> None:
    results = load(path)
    if faults := published.faults(results):
        raise ValueError(f"{path} is not one whole run: {'; '.join(faults[:MOST_FAULTS_SHOWN])}")
    run = Published(results)
    pages = {page: rewritten(page, run) for page in BLOCKS}
    results.save(published.PATHS[run.mode])
    if run.mode == USUAL:
        charts.headline(headlines.figures(run), run.run["host"]).savefig(CHART, dpi=110, bbox_inches="tight")
    for page, text in pages.items():
        page.write_text(text, "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the docs' figures from one whole run of `make bench`.")
    parser.add_argument("run", type=Path, nargs="?", help="by default, the published ones")
    given = parser.parse_args().run
    try:
        for path in [given] if given else published.PATHS.values():
            publish(path)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
