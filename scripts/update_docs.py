"""Runs the examples of the manual, and rewrites the outputs, numbers and figures that it shows.

    python scripts/update_docs.py [--check] [--quick] [PAGE...]

The default is every page with checked results; `doc_examples.py` describes their markup.
The slow examples take several minutes, need `pip install ".[test-torch]" scikit-learn`, and download two
models of 380 MB in all.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from doc_examples import PageRun
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
MAX_FIGURE_WIDTH = 1400


def compress_figure(source: Path, target: Path) -> None:
    """Save `source` with a palette, because every version of a figure stays in the repository."""
    target.parent.mkdir(exist_ok=True)
    with Image.open(source) as original:
        image = original.convert("RGB")
    image.thumbnail((MAX_FIGURE_WIDTH, image.height), Image.Resampling.LANCZOS)
    image.quantize(256, Image.Quantize.MAXCOVERAGE).save(target, optimize=True)


def has_generated_results(page: Path) -> bool:
    text = page.read_text("utf-8")
    return "```text output" in text or f"../figures/{page.stem}/" in text


def process_page(page: Path, directory: Path, *, check_only: bool, include_slow: bool) -> list[str]:
    """Run `page`, update it unless `check_only`, and return the mismatches that it had."""
    run = PageRun(page, directory, include_slow).execute()
    if not check_only:
        page.write_text(run.updated_text, "utf-8", newline="\n")
        for target, source in run.figures.items():
            compress_figure(source, target)
    return run.mismatches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pages", nargs="*", type=Path)
    parser.add_argument("--check", action="store_true", help="change no file, and fail on a mismatch")
    parser.add_argument("--quick", action="store_true", help="skip the slow examples")
    arguments = parser.parse_args()
    os.environ["MPLBACKEND"] = "Agg"
    checked_pages = filter(has_generated_results, sorted(ROOT.glob("docs/**/*.md")))
    mismatch_count = 0
    for page in arguments.pages or checked_pages:
        with tempfile.TemporaryDirectory() as directory:
            mismatches = process_page(
                page.resolve(), Path(directory), check_only=arguments.check, include_slow=not arguments.quick
            )
        print(f"{page.name}: {len(mismatches)} mismatches", *mismatches, sep="\n", flush=True)
        mismatch_count += len(mismatches)
    sys.exit(arguments.check and mismatch_count > 0)


if __name__ == "__main__":
    main()
