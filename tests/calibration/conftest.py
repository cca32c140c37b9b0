import importlib.util

import numpy as np
import pytest


@pytest.fixture(scope="session")
def readings():
    """A function that simulates (drive, response) with known terms, independently of the package."""

    def make_readings(levels=None, count=400, *, terms=(1e-4, 0, 1e-3), transfer=None, shuffle=False, dark=0):
        rng = np.random.default_rng(0)
        drive = np.repeat(np.linspace(0, 1, 11) if levels is None else levels, count)
        if shuffle:
            rng.shuffle(drive)
        x = drive if transfer is None else transfer(drive)
        deviation = np.sqrt(terms[0] + terms[1] * np.abs(x) + terms[2] * x * x)
        return drive, dark + x + deviation * rng.standard_normal(len(drive))

    return make_readings


@pytest.fixture(scope="session")
def covers():
    """A predicate: the 95% interval, widened 1.6 times, contains `expected`. It fails with p = 1/600."""

    def is_covered(estimate, expected):
        bound = estimate.high if expected > estimate.value else estimate.low
        return abs(expected - estimate.value) <= 1.6 * abs(bound - estimate.value)

    return is_covered


@pytest.fixture(scope="session")
def validation_script(repository):
    """scripts/validate_calibration.py, whose checks the tests run at a smaller size."""
    path = repository / "scripts" / "validate_calibration.py"
    spec = importlib.util.spec_from_file_location("validate_calibration", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
