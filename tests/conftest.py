import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import hwnoise

os.environ["MPLBACKEND"] = "Agg"
# Child processes import the same copy of the package, and so share its compiled kernels.
os.environ["PYTHONPATH"] = str(Path(hwnoise.__file__).parents[1])

settings.register_profile(
    "quick",
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).parent.parent


@pytest.fixture(scope="session")
def reference_data():
    directory = os.environ.get("HWNOISE_REFERENCE_DATA")
    if not directory:
        pytest.skip("HWNOISE_REFERENCE_DATA does not name the directory of the reference data")
    return Path(directory)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs `hwnoise ARGUMENTS` in this process, and returns a CompletedProcess."""
    from hwnoise.cli.app import main

    def run_command(*arguments):
        argv = ["hwnoise", *map(str, arguments)]
        monkeypatch.setattr(sys, "argv", argv)
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        captured = capsys.readouterr()
        return subprocess.CompletedProcess(argv, exit_info.value.code, captured.out, captured.err)

    return run_command
