"""A stored run of in-situ training opens without PyTorch."""

import shutil

import pytest

import hwnoise as hw
from hwnoise.plotting.saving import build_figure


def test_stored_run_loads_and_exports(repository, tmp_path, cli):
    path = shutil.copy(repository / "tests" / "pytorch" / "stored" / "in_situ_training.h5", tmp_path)
    run = hw.load_run(path)
    assert (run.kind, run.write_count, run.losses.shape) == ("in_situ_training", 40, (20,))
    assert run.losses[0] == pytest.approx(2.5)  # the weights start at 0, and the targets are 1 and -2
    assert build_figure(run.draw).axes[0].get_xlabel() == "training step"
    for command in ("show", "export", "report"):
        assert cli(command, path).returncode == 0
