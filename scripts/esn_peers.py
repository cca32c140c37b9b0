"""Noisy reservoirs in JAX, PyTorch, NumPy and ReservoirPy. A job returns the output's mean and variance.

Every peer uses float32, merges additive and multiplicative noise into one draw, stores only the output, and
has a job for each matrix product that suits the matrix.
"""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental import sparse as jax_sparse
from scipy import sparse
from timing import Job

import hwnoise as hw
from hwnoise.device.reservoir import UniformCoupling

warnings.filterwarnings("ignore", message="Sparse")


def compute_drives_and_readout(reservoir: hw.Reservoir, inputs: np.ndarray) -> list[np.ndarray]:
    """Return the input's drive at each step and the readout weights, in float32."""
    return [np.float32(np.outer(inputs, reservoir.input_matrix)), np.float32(reservoir.w_out)]


def build_products(reservoir: hw.Reservoir, to_dense: Callable, to_sparse: Callable) -> dict[str, Callable]:
    """Return one library's implementations of gamma * w_res' @ y[neuron, repeat], by name suffix."""
    w_res = reservoir.w_res
    if isinstance(w_res, UniformCoupling):
        return {"": lambda y: reservoir.gamma * w_res.weight * y.sum(0)[None]}
    matrix = to_dense(np.float32(reservoir.gamma * reservoir.to_dense_coupling().T).copy())
    products = {"": lambda y: matrix @ y}
    if sparse.issparse(w_res):
        packed = to_sparse(sparse.csr_array(reservoir.gamma * w_res.T, dtype=np.float32))
        products[" sparse"] = lambda y: packed @ y
    return products


def build_jax_jobs(
    reservoir: hw.Reservoir, inputs: np.ndarray, repeats: int, linear: bool, variance: float
) -> dict[str, Job]:
    drives, w_out = map(jnp.asarray, compute_drives_and_readout(reservoir, inputs))
    shape = reservoir.n, repeats

    def build_job(product: Callable) -> Job:
        def step(y: Any, step_inputs: Any) -> Any:
            drive, noise = step_inputs
            x = drive[:, None] + product(y)
            x = x if linear else jnp.tanh(x)
            normals = jax.random.normal(noise, shape) if repeats > 1 else noise
            y = x + jnp.sqrt(variance + variance * x * x) * normals
            return y, w_out @ y

        @jax.jit
        def run(key: Any) -> Any:
            # One trajectory is faster if all its noise is drawn in advance.
            step_keys = jax.random.split(key, len(drives))
            noise = step_keys if repeats > 1 else jax.random.normal(key, (len(drives), *shape))
            outputs = jax.lax.scan(step, jnp.zeros(shape), (drives, noise))[1]
            return outputs.mean(1), outputs.var(1)

        return lambda: jax.block_until_ready(run(jax.random.key(1)))

    products = build_products(reservoir, jnp.asarray, jax_sparse.BCSR.from_scipy_sparse)
    return {f"JAX{name}": build_job(product) for name, product in products.items()}


def build_torch_jobs(
    reservoir: hw.Reservoir, inputs: np.ndarray, repeats: int, linear: bool, variance: float
) -> dict[str, Job]:
    drives, w_out = map(torch.from_numpy, compute_drives_and_readout(reservoir, inputs))

    def build_job(product: Callable) -> Job:
        @torch.inference_mode()
        def run() -> Any:
            y, noise, sigma = torch.zeros(3, reservoir.n, repeats)
            outputs, floor = torch.empty(len(drives), repeats), torch.tensor(variance)
            for drive, output in zip(drives, outputs, strict=True):
                torch.add(product(y), drive[:, None], out=y)
                y = y if linear else y.tanh_()
                y.addcmul_(torch.addcmul(floor, y, y, value=variance, out=sigma).sqrt_(), noise.normal_())
                torch.mv(y.T, w_out, out=output)
            return outputs.mean(1), outputs.var(1, correction=0)

        return run

    products = build_products(
        reservoir, torch.from_numpy, lambda m: torch.sparse_csr_tensor(m.indptr, m.indices, m.data, m.shape)
    )
    return {f"PyTorch{name}": build_job(product) for name, product in products.items()}


def build_numpy_jobs(
    reservoir: hw.Reservoir, inputs: np.ndarray, repeats: int, linear: bool, variance: float
) -> dict[str, Job]:
    drives, w_out = compute_drives_and_readout(reservoir, inputs)

    def build_job(product: Callable) -> Job:
        def run() -> Any:
            rng = np.random.Generator(np.random.SFC64(1))
            y, noise = np.zeros((2, reservoir.n, repeats), np.float32)
            outputs = np.empty((len(drives), repeats), np.float32)
            for drive, output in zip(drives, outputs, strict=True):
                np.add(product(y), drive[:, None], out=y)
                y = y if linear else np.tanh(y, out=y)
                rng.standard_normal(dtype=np.float32, out=noise)
                y += np.sqrt(variance + variance * y * y) * noise
                np.matmul(w_out, y, out=output)
            return outputs.mean(1), outputs.var(1)

        return run

    products = build_products(reservoir, np.asarray, lambda matrix: matrix)
    return {f"NumPy{name}": build_job(product) for name, product in products.items()}


def build_reservoirpy_job(reservoir: hw.Reservoir, inputs: np.ndarray) -> Job:
    """ReservoirPy has no noise, so it does less work."""
    from reservoirpy.nodes import Reservoir

    matrices = {"W": reservoir.gamma * reservoir.w_res.T, "Win": reservoir.input_matrix.T}
    return lambda: (Reservoir(**matrices, bias=0.0).run(inputs[:, None]) @ reservoir.w_out, 0.0)


def build_peer_jobs(
    reservoir: hw.Reservoir, inputs: np.ndarray, repeats: int, linear: bool, variance: float
) -> dict[str, Job]:
    """Return every peer's jobs, for neurons whose D_A and D_M both equal `variance`."""
    jobs: dict[str, Job] = {}
    for build_jobs in (build_jax_jobs, build_torch_jobs, build_numpy_jobs):
        jobs |= build_jobs(reservoir, inputs, repeats, linear, variance)
    if repeats == 1 and not linear:
        jobs["ReservoirPy"] = build_reservoirpy_job(reservoir, inputs)
    return jobs
