"""Time `predict_noise` for 200 steps of 5,000 neurons. The target is 5 s on two cores.

Usage: python scripts/benchmark_theory.py [TEXT]   (only the cases whose row contains TEXT)
"""

import sys
import time

import numpy as np

import hwnoise as hw

NEURON_COUNT, STEP_COUNT = 5000, 200
WHITE = {"d_a": 1e-2, "d_m": 1e-2}
ALL_WHITE = WHITE | dict.fromkeys(("d_s", "d_a_common", "d_m_common", "d_drive", "d_floor", "d_gain"), 1e-3)
SLOW = {"d_a": 1e-3, "d_flicker": 1e-3, "d_drift": 1e-3, "bandwidth": 0.3}
MATRICES = {
    **{f"band {zeta}": lambda n, zeta=zeta: hw.band_matrix(n, zeta) for zeta in (2, 14, 20, 50, 200, 2000)},
    **{f"wrapped {zeta}": lambda n, zeta=zeta: hw.band_matrix(n, zeta, "wrapped") for zeta in (7, 120)},
    "ring": hw.ring_matrix,
    "uniform": hw.uniform_matrix,
    "sparse": lambda n: hw.random_matrix(n, density=10 / n),
}
CASES = [
    *(
        (matrix, name, "D_A and D_M", WHITE, 1.0)
        for matrix in list(MATRICES)[:-1]
        for name in ("linear", "tanh")
    ),
    ("sparse", "linear", "D_A", {"d_a": 1e-2}, 1.0),
    ("sparse", "tanh", "D_A and D_M", WHITE, 1.0),
    ("band 2", "linear", "all white terms", ALL_WHITE, 1.0),
    ("band 20", "linear", "D_A and D_M", WHITE, 0.5),
    ("band 20", "linear", "all white terms", ALL_WHITE, 0.5),
    ("band 2", "tanh", "slow terms", SLOW, 1.0),
    ("band 2", "tanh", "slow terms, multiplexed", SLOW | {"layout": "multiplexed", "guard_slots": 4}, 1.0),
]

if __name__ == "__main__":
    print("| Matrix | Neurons | Noise | Leak | Seconds | CPU seconds |\n|---|---|---|---|---|---|")
    w_in, inputs = np.random.default_rng(0).uniform(-1, 1, NEURON_COUNT), np.sin(np.arange(STEP_COUNT) / 16)
    for matrix, name, noise, settings, leak in CASES:
        if "".join(sys.argv[1:]) in (row := f"| {matrix} | {name} | {noise} | {leak:g} |"):
            reservoir = hw.Reservoir(w_in=w_in, w_res=MATRICES[matrix](NEURON_COUNT), gamma=0.9, leak=leak)
            device = hw.open_device(name, seed=1, **settings)
            start_time, start_cpu_time = time.perf_counter(), time.process_time()
            hw.predict_noise(device, reservoir, inputs)
            seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
            print(f"{row} {seconds:.1f} | {cpu_seconds:.1f} |", flush=True)
