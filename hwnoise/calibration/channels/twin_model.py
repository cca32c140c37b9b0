"""Converts a `ChannelFit` into the models of a twin."""

import numpy as np

from hwnoise.calibration.channels.cells import UNBOUNDED
from hwnoise.calibration.channels.crosstalk import pad_rows
from hwnoise.calibration.channels.curves import resample_curves
from hwnoise.calibration.channels.fit import ChannelFit
from hwnoise.core.types import Array
from hwnoise.device.channel_model import ChannelModel
from hwnoise.device.neuron_model import NeuronModel
from hwnoise.device.neurons import Scale
from hwnoise.physics.white_noise import LAW_TERMS

_MAX_KNOTS, _MIN_KNOTS, _MAX_CURVE_VALUES = 129, 33, 2**20


def _factor_out_mean(values: Array, means: Array) -> Array:
    """Return values / means, and 1 where the mean is zero."""
    return np.asarray(np.divide(values, means, out=np.ones_like(values), where=means > 0))


def build_channel_models(
    fit: ChannelFit, drive: Scale, response: Scale, step_time: float
) -> tuple[NeuronModel, ChannelModel]:
    """Return the mean channel and all channels. `drive` and `response` map normalised to the fit's units."""
    crosstalk, gain, count = fit.crosstalk, response.gain, len(fit.dark)
    drives, curves = (fit.drives - drive.offset) / drive.gain, crosstalk.curves / gain
    knot_count = max(_MIN_KNOTS, min(_MAX_KNOTS, _MAX_CURVE_VALUES // count))
    if len(drives) > knot_count or not np.allclose(np.diff(drives), np.diff(drives).mean(), 1e-4, 0):
        curves = resample_curves(drives, curves, knot_count)
    sources, is_entry = pad_rows(crosstalk.matrix)
    weights = np.zeros(sources.shape)
    weights[is_entry] = crosstalk.matrix.data
    law = fit.law.terms.T[:3] * gain ** np.arange(-2.0, 1.0)[:, None]
    loadings = fit.modes.loadings / np.array([gain, 1.0])[:, None, None]
    common = np.square(loadings).sum(axis=1).mean(axis=1)
    # Without modes, d_a_common and d_m_common act on all channels alike if a user sets them.
    loadings = _factor_out_mean(loadings, np.sqrt(common)[:, None, None])
    is_bounded = np.abs(fit.cells.reading_range) < UNBOUNDED / 2
    reading_range = (fit.cells.reading_range * is_bounded - response.offset) / gain
    arrays = {
        "curves": curves,
        "offsets": (crosstalk.offsets - fit.dark) / gain,
        "dark": (fit.dark - response.offset) / gain,
        "reading_range": np.where(is_bounded, reading_range, fit.cells.reading_range),
        "crosstalk_sources": sources,
        "crosstalk_weights": weights,
        "stray_light": crosstalk.stray_light,
        "law_factors": _factor_out_mean(law, law.mean(axis=1, keepdims=True)),
        "loadings": loadings if fit.modes.rank else np.eye(2)[..., None].repeat(count, axis=2),
    }
    drive_range = tuple(drives[[0, -1]].round(12).tolist())
    neurons = dict(zip(LAW_TERMS, law.mean(axis=1).tolist(), strict=True)) | {
        "transfer": "table",
        "table_drive": drives.tolist(),
        "table_response": (fit.signal[:, ~fit.is_dead].mean(axis=1) / gain).tolist(),
        "drive_range": drive_range,
        "step_time": step_time,
        "d_a_common": float(common[0]),
        "d_m_common": float(common[1]),
        "d_drive": float(fit.law.pooled[3:].sum()) / drive.gain**2,
    }
    channels = {name: array.astype(np.float32) for name, array in arrays.items()}
    return NeuronModel.parse(neurons), ChannelModel.parse(channels | {"drive_range": drive_range})
