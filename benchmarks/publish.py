"""Makes one whole run the docs' own: `python benchmarks/publish.py benchmarks/results/run-....json`.

It saves the run as published.json, draws the README's chart, and rewrites what stands between `<!-- figures: NAME -->`
and `<!-- end -->` in the README and on the performance page.
"""

import argparse
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))
import charts
import headlines
import page_tables
import published
from published import Published
from results import load

ROOT = Path(__file__).parents[1]
CHART = ROOT / "docs/headline.png"
BLOCKS = {ROOT / "README.md": {"claims": headlines.claims}, ROOT / "docs/performance.md": page_tables.BLOCKS}
MARKED = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
MOST_FAULTS_SHOWN = 5


def rewritten(page: Path, run: Published) -> str:
    """Return a page with this run's figures. It must show each of its blocks once."""
    text, blocks = page.read_text("utf-8"), BLOCKS[page]
    names = [name for _, name, _ in MARKED.findall(text)]
    if sorted(names) != sorted(blocks):
        raise ValueError(f"{page} must have each of the blocks {sorted(blocks)} once, and has {sorted(names)}")
    return MARKED.sub(lambda match: f"{match[1]}\n{blocks[match[2]](run)}\n\n{match[3]}", text)


def main() -> None:
    parser = argparse.ArgumentParser(description="Write the docs' figures from one whole run of `make bench`.")
    parser.add_argument("run", type=Path, nargs="?", default=published.PATH, help="by default, the published one")
    path = parser.parse_args().run
    try:
        results = load(path)
        if faults := published.faults(results):
            raise ValueError(f"{path} is not one whole run: {'; '.join(faults[:MOST_FAULTS_SHOWN])}")
        run = Published(results)
        pages = {page: rewritten(page, run) for page in BLOCKS}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    results.save(published.PATH)
    charts.headline(headlines.figures(run), run.run["host"]).savefig(CHART, dpi=110, bbox_inches="tight")
    for page, text in pages.items():
        page.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
