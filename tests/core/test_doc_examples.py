"""The checker of the manual's results must detect each kind of stale result."""

import pytest
from doc_examples import PageRun, compare_outputs, find_unchecked_numbers, format_number, parse_number
from hypothesis import given, strategies as st

PAGE = """```python
from pathlib import Path

nmse = 0.1234
print("fits", nmse)
Path("fit.png").touch()
```

```text output
fits 0.1234
```

The NMSE is 0.12<!-- = nmse -->, or 12%<!-- = nmse -->. ![Fit](../figures/page/fit.png)

<!-- test: assert nmse < 1 -->

```python slow
print(7)
```

```text output
7
```
"""


@pytest.fixture
def run_page(tmp_path):
    def run_text(text, include_slow=False):
        (tmp_path / "page.md").write_text(text, "utf-8")
        return PageRun(tmp_path / "page.md", tmp_path, include_slow).execute()

    return run_text


@pytest.mark.parametrize(
    ("current", "stale"),
    [
        ("fits 0.1234", "fits 0.139"),
        ("fits 0.1234", "no-fit 0.1234"),
        ("0.12<", "0.14<"),
        ("12%", "14%"),
        ("\n7\n", "\n8\n"),
    ],
)
def test_a_stale_result_is_reported_and_updated(run_page, current, stale):
    assert run_page(PAGE, include_slow=True).mismatches == []
    run = run_page(PAGE.replace(current, stale), include_slow=True)
    assert (len(run.mismatches), run.updated_text) == (1, PAGE)


def test_slow_results_are_kept_by_default(run_page):
    text = PAGE.replace("print(7)", "1 / 0")
    run = run_page(text)
    assert (run.mismatches, run.updated_text) == ([], text)


def test_missing_figures_and_failed_examples_are_reported(run_page):
    assert "no example wrote map.png" in run_page(PAGE.replace("page/fit", "page/map")).mismatches[0]
    with pytest.raises(AssertionError):
        run_page(PAGE.replace("nmse < 1", "nmse > 1"))
    with pytest.raises(RuntimeError, match="Exit status 2"):
        run_page("```sh\nhwnoise show missing.h5\n```\n")


@pytest.mark.parametrize(
    ("shown", "actual", "is_equal"),
    [
        ("a  1.00e-3\n", "a 0.00101\n", True),
        ("1.00e-3", "1.04e-3", False),
        ("0.3%", "0.4%", True),
        ("-0.30", "0.30", False),
        ("2 dead", "3 dead", False),
        ("3,600", "3,900", False),
        ("narma10", "narma2", False),
        ("1 2", "1", False),
    ],
)
def test_outputs_are_compared_within_the_tolerance(shown, actual, is_equal):
    assert (compare_outputs(shown, actual) == []) == is_equal


@given(st.floats(-1e6, 1e6), st.sampled_from(["1", "0.12", "5%", "1.0e-4", "1,000"]))
def test_a_formatted_number_is_within_its_rounding_error(value, template):
    parsed, rounding_error = parse_number(format_number(value, template))
    assert abs(parsed - value) <= rounding_error * 1.001 + 1e-320


def test_numbers_in_prose_need_a_source():
    prose = "Step 3 gives 0.1234, 0.5 and 7% within 95%, with `rtol=0.1`. <!-- constants: 95% -->"
    assert find_unchecked_numbers(PAGE + prose) == ["0.5", "7%"]
