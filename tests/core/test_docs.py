"""Runs every example in the README and the docs, checks their results, and follows their links."""

import re
from pathlib import Path

import pytest
from doc_examples import FENCE, PageRun, find_unchecked_numbers, is_torch_required

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIALS = sorted(ROOT.glob("docs/tutorials/*.md"))
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name + "-needs_torch" * is_torch_required(page))
def test_examples_run_and_give_the_shown_results(page, tmp_path):
    if is_torch_required(page):
        pytest.importorskip("torch")
    mismatches = PageRun(page, tmp_path).execute().mismatches
    assert not mismatches, "\n".join([*mismatches, "scripts/update_docs.py rewrites the results."])


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.name)
def test_tutorials_show_no_unchecked_result(page):
    text = page.read_text("utf-8")
    assert "```text output" in text
    assert find_unchecked_numbers(text) == []
    assert "text" not in [info for info, _ in re.findall(FENCE, text, re.M | re.S)]


@parametrize_pages
def test_links_resolve(page):
    text = re.sub(r"^```.*?^```$|<!--.*?-->|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.M | re.S)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
