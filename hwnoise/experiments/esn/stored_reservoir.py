"""Serialisation of a reservoir as the settings and arrays of a run file."""

from typing import Any

import numpy as np

from hwnoise.device.reservoir import Reservoir, UniformCoupling
from hwnoise.runfile.record import Input, Record

_SCALARS = ("gamma", "beta", "leak")


def store_reservoir(reservoir: Reservoir) -> tuple[dict[str, Any], dict[str, Input]]:
    settings = {"neurons": reservoir.n} | {name: getattr(reservoir, name) for name in _SCALARS}
    w_in, w_res, w_out = reservoir.w_in, reservoir.w_res, reservoir.w_out
    arrays = {
        "w_in": Input(w_in, ("input", "neuron")[-w_in.ndim :], description="input weights"),
        "w_out": Input(w_out, ("neuron", "output")[: w_out.ndim], description="readout"),
        "bias": Input(reservoir.bias, ("neuron",), description="bias of each neuron's drive"),
    }
    if isinstance(w_res, UniformCoupling):
        settings["uniform_weight"] = float(w_res.weight)
    elif isinstance(w_res, np.ndarray):
        arrays["w_res"] = Input(w_res, ("source", "neuron"), description="reservoir matrix")
    else:
        entries = w_res.tocoo()
        arrays["w_res_source"] = Input(entries.row, ("entry",), description="row of each sparse entry")
        arrays["w_res_neuron"] = Input(entries.col, ("entry",), description="column of each sparse entry")
        arrays["w_res_weight"] = Input(entries.data, ("entry",), description="sparse reservoir matrix")
    return settings, arrays


def load_reservoir(record: Record) -> Reservoir:
    settings, arrays, size = record.settings, record.arrays, record.settings["neurons"]
    w_res: Any
    if "uniform_weight" in settings:
        w_res = UniformCoupling(size, settings["uniform_weight"])
    elif "w_res" in arrays:
        w_res = arrays["w_res"]
    else:
        from scipy import sparse

        coordinates = arrays["w_res_source"], arrays["w_res_neuron"]
        w_res = sparse.csr_array((arrays["w_res_weight"], coordinates), shape=(size, size))
    weights: dict[str, Any] = {name: arrays[name] for name in ("w_in", "w_out", "bias")}
    return Reservoir(w_res=w_res, **weights, **{name: settings[name] for name in _SCALARS})
