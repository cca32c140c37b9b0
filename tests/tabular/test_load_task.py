import numpy as np
import pytest

import hwnoise as hw

DATED_SERIES = "day,price\n" + "".join(f"2024-01-{day:02},{day % 7}.5\n" for day in range(1, 21))


@pytest.mark.parametrize("footer", ["Total,73\n", "Total,73\nMean,3.65\n"])
def test_summary_row_below_dates_is_rejected(tmp_path, footer):
    (tmp_path / "prices.csv").write_text(DATED_SERIES + footer)
    with pytest.raises(hw.InputError, match="line 22 has 'Total' instead of a date"):
        hw.load_task(tmp_path / "prices.csv")


@pytest.mark.parametrize(("footer", "step_count"), [("", 19), ("End of data\n", 19), (",4.5\n", 20)])
def test_other_rows_below_dates_are_accepted(tmp_path, footer, step_count):
    (tmp_path / "prices.csv").write_text(DATED_SERIES + footer)
    assert len(hw.load_task(tmp_path / "prices.csv").inputs) == step_count


VOLTS = (2 + np.sin(np.arange(300) / 7)).round(4)
TIMED_SERIES = "time,volts\n" + "".join(f"{index},{value}\n" for index, value in enumerate(VOLTS))


@pytest.mark.parametrize(
    "text",
    [
        f"{TIMED_SERIES},{VOLTS.sum():.4f}\n",
        f"{TIMED_SERIES}{sum(range(300))},{VOLTS.sum():.1f}\n,{VOLTS.mean()}\n",
        "volts\n" + "".join(f"{value}\n" for value in [*VOLTS, VOLTS.sum()]),
    ],
    ids=["empty time", "summed time", "no time"],
)
def test_unlabelled_total_is_not_a_step(tmp_path, text):
    (tmp_path / "series.csv").write_text(text)
    assert hw.load_task(tmp_path / "series.csv").targets.ravel().tolist() == VOLTS[1:].tolist()


def test_row_without_a_time_is_rejected(tmp_path):
    (tmp_path / "series.csv").write_text(f"{TIMED_SERIES},{VOLTS.mean()}\n")
    with pytest.raises(hw.InputError, match="line 302 has no 'time'"):
        hw.load_task(tmp_path / "series.csv")


@pytest.mark.parametrize("options", [{}, {"inputs": "input", "targets": "target"}])
@pytest.mark.parametrize(("shape", "is_transposed"), [((300, 3), False), ((300, 3), True), ((20, 50), False)])
def test_multichannel_array_keeps_its_shape(tmp_path, shape, is_transposed, options):
    inputs = np.random.default_rng(0).random(shape)
    np.savez(tmp_path / "series.npz", input=inputs.T if is_transposed else inputs, target=inputs[:, 0] * 2)
    task = hw.load_task(tmp_path / "series.npz", **options)
    np.testing.assert_array_equal(task.inputs, inputs)
    np.testing.assert_array_equal(task.targets, inputs[:, :1] * 2)


def test_target_of_another_length_is_rejected(tmp_path):
    np.savez(tmp_path / "series.npz", input=VOLTS, target=VOLTS[1:])
    with pytest.raises(hw.InputError, match="'target' has a different shape"):
        hw.load_task(tmp_path / "series.npz", horizon=1)


@pytest.mark.parametrize("cell", ["ERR", "NaN", "0.5x", "about 0.5", "#DIV/0!", '""'])
def test_invalid_first_step_is_rejected(tmp_path, cell):
    (tmp_path / "series.csv").write_text(f"signal\n{cell}\n" + "".join(f"{i % 7}.5\n" for i in range(500)))
    with pytest.raises(hw.InputError, match="line 2 is not a row of numbers"):
        hw.load_task(tmp_path / "series.csv")


@pytest.mark.parametrize("header", ["error", "signal\n-", "Title\n0.5dBm"])
def test_unusual_header_is_not_an_invalid_step(tmp_path, header):
    (tmp_path / "series.csv").write_text(f"{header}\n" + "".join(f"{i % 7}.5\n" for i in range(500)))
    assert len(hw.load_task(tmp_path / "series.csv").inputs) == 499
