"""The input files of benchmark_commands.py. Each writer takes a path and a size, and is seeded."""

from pathlib import Path

import numpy as np

import hwnoise as hw


def _write_table(path: Path, header: str, rows: np.ndarray, row_format: str | None = None) -> None:
    row_format = (row_format or ",".join(["%.6g"] * rows.shape[1])) + "\n"
    with path.open("w") as file:
        file.write(header + "\n")
        for block in np.array_split(rows, 1 + rows.size // 100_000):
            file.write(row_format * len(block) % tuple(block.ravel().tolist()))


def _draw_readings(drives: np.ndarray) -> np.ndarray:
    means = np.sin(1.3 * drives) ** 2
    return np.random.default_rng(1).normal(means, np.sqrt(1e-4 + 1e-3 * means**2))


def write_readings(path: Path, row_count: int) -> None:
    drives = np.random.default_rng(0).integers(0, 21, row_count) / 20
    if path.suffix == ".npz":
        np.savez(path, drive=drives, response=_draw_readings(drives))
    else:
        _write_table(path, "drive,response", np.column_stack([drives, _draw_readings(drives)]))


def write_frames(path: Path, channel_count: int) -> None:
    drives = np.random.default_rng(0).permuted(np.tile(np.linspace(0, 1, 11), (37, 1)), axis=1).ravel()
    gains = np.random.default_rng(2).uniform(0.8, 1.1, (channel_count // 23, 23))
    np.savez(path, drive=drives, response=_draw_readings(drives[:, None, None] * gains).astype(np.float32))


def write_inputs(path: Path, step_count: int) -> None:
    _write_table(path, "input", np.random.default_rng(0).uniform(0, 0.5, (step_count, 1)))


def write_recording(path: Path, step_count: int, node_count: int = 23) -> None:
    inputs = np.random.default_rng(0).uniform(0, 0.5, step_count)
    device = hw.open_device("tanh", d_a=1e-6, d_m=1e-4, seed=1)
    np.savez(path, inputs=inputs, states=hw.record_states(device, inputs, 3, node_count=node_count).states)


def write_wide_recording(path: Path, node_count: int) -> None:
    write_recording(path, 3001, node_count)


def write_products(path: Path, vector_count: int) -> None:
    random = np.random.default_rng(0)
    inputs, weights = random.uniform(-1, 1, (vector_count, 19)), random.uniform(-1, 1, (13, 19))
    outputs = random.normal(8 * np.tanh(inputs @ random.normal(weights, 0.02).T / 8), 0.03)
    np.savez(path, inputs=inputs, outputs=outputs, weights=weights)


def write_sequences(path: Path, sequence_count: int) -> None:
    random = np.random.default_rng(0)
    lengths, labels = random.integers(20, 60, sequence_count), random.integers(0, 5, sequence_count)
    index, step = np.repeat(np.arange(sequence_count), lengths), np.concatenate([*map(np.arange, lengths)])
    values = random.normal(np.sin(0.2 * step * (1 + labels[index])), 0.3)
    _write_table(path, "sequence,label,input", np.column_stack([index, labels[index], values]))


def write_ramps(path: Path, ramp_count: int) -> None:
    ramps = np.random.default_rng(0).normal(1 - np.exp(-np.arange(130) / 41), 0.01, (ramp_count, 130)).T
    header = ",".join(f"ramp {index}" for index in range(ramp_count))
    _write_table(path, header, 1 - ramps if "depression" in path.name else ramps)


def write_recording_twin(path: Path, _: int) -> None:
    write_recording(path.with_suffix(".npz"), 1501)
    hw.calibrate_recording(hw.load_recording(path.with_suffix(".npz"))).save(path)


def write_noise_run(path: Path, step_count: int) -> None:
    hw.esn_noise_study(hw.open_device("optical", seed=1), neurons=8, repeats=20, steps=step_count, out=path)


WRITERS = {
    "readings.csv": write_readings,
    "readings.npz": write_readings,
    "frames.npz": write_frames,
    "inputs.csv": write_inputs,
    "recording.npz": write_recording,
    "nodes.npz": write_wide_recording,
    "products.npz": write_products,
    "sequences.csv": write_sequences,
    "potentiation.csv": write_ramps,
    "depression.csv": write_ramps,
    "twin.toml": write_recording_twin,
    "steps.h5": write_noise_run,
}
"""By file name."""
