import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hwnoise as hw
from hwnoise.kernels.pool import map_blocks


def run_python(code, directory=None):
    return subprocess.run(
        [sys.executable, "-c", code], cwd=directory, capture_output=True, text=True, check=True
    ).stdout


def test_every_public_name_resolves():
    assert all(getattr(hw, name).__name__ == name for name in hw.__all__)
    assert not hasattr(hw, "nothing")


def test_help_imports_no_heavy_library():
    loaded = run_python("import sys, hwnoise.cli.app; print(*sys.modules)").split()
    assert not {"numpy", "numba", "pydantic", "h5py", "matplotlib", "pyvisa"} & set(loaded)


def test_kernel_cache_is_invalidated_by_a_sibling_file(tmp_path):
    (tmp_path / "outer.py").write_text(
        "from hwnoise.kernels.jit import compile_kernel\nfrom inner import value\n"
        "@compile_kernel\ndef outer(): return value()\n"
    )

    def run_kernel(value):
        inner = "from hwnoise.kernels.jit import compile_routine\n"
        inner += f"@compile_routine\ndef value(): return {value}\n"
        (tmp_path / "inner.py").write_text(inner)
        return run_python(
            "from outer import outer; print(outer(), len(outer.stats.cache_hits))", tmp_path
        ).split()

    assert [run_kernel(1), run_kernel(1), run_kernel(22)] == [["1", "0"], ["1", "1"], ["22", "0"]]


def compute_variance(seed):
    return hw.esn_noise_study(hw.open_device("tanh", seed=seed, d_a=1e-3), steps=30).variance


def test_one_seed_gives_the_same_bits_in_another_process():
    code = "import hwnoise as hw; d = hw.open_device('tanh', seed=5, d_a=1e-3)\n"
    assert run_python(code + "print(hw.esn_noise_study(d, steps=30).variance.tolist())").strip() == str(
        compute_variance(5).tolist()
    )


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_creates_a_new_pool():
    expected = compute_variance(1)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(int(not np.array_equal(compute_variance(1), expected))), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_pool_accepts_concurrent_and_nested_calls():
    with ThreadPoolExecutor(4) as executor:
        variances = list(executor.map(compute_variance, range(4)))
    np.testing.assert_array_equal(variances, [compute_variance(seed) for seed in range(4)])
    products = map_blocks(lambda outer: map_blocks(lambda inner: outer * inner, range(3)), range(3))
    assert products[2] == [0, 2, 4]


def test_an_emulator_is_picklable():
    device = hw.open_device("optical", seed=1)
    assert pickle.loads(pickle.dumps(device)).neurons.respond(0.5) == device.neurons.respond(0.5)
