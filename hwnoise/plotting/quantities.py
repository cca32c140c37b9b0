"""How figures name the settings and metrics whose names are not already plain words."""

from typing import NamedTuple


class Quantity(NamedTuple):
    words: str
    symbol: str = ""
    """Mathtext, without the dollar signs."""
    unit: str = ""
    """Applies where a run file has no unit for the quantity."""


def _define_variance(words: str, subscript: str, unit: str = "") -> Quantity:
    return Quantity(words, rf"D_\mathrm{{{subscript}}}", unit)


_SQUARED = "normalised²"

QUANTITIES = {
    # Neurons
    "d_a": _define_variance("additive noise", "A", _SQUARED),
    "d_s": _define_variance("shot noise", "S", "normalised"),
    "d_m": _define_variance("multiplicative noise", "M"),
    "d_a_common": _define_variance("common additive noise", "A,common", _SQUARED),
    "d_m_common": _define_variance("common multiplicative noise", "M,common"),
    "d_drive": _define_variance("drive noise", "drive", _SQUARED),
    "d_floor": _define_variance("meter noise", "floor", _SQUARED),
    "d_flicker": _define_variance("flicker noise", "flicker", _SQUARED),
    "d_telegraph": _define_variance("telegraph noise", "telegraph", _SQUARED),
    "d_drift": _define_variance("drift", "drift", _SQUARED),
    "d_bias_drift": _define_variance("bias drift", "bias", _SQUARED),
    "d_gain": _define_variance("gain spread", "gain"),
    "d_offset": _define_variance("offset spread", "offset", _SQUARED),
    "noise_table": Quantity("tabulated noise"),
    "dead_fraction": Quantity("fraction of dead neurons"),
    "dac_bits": Quantity("DAC resolution", unit="bits"),
    "adc_bits": Quantity("ADC resolution", unit="bits"),
    "adc_range": Quantity("ADC range"),
    "adc_step": Quantity("ADC step"),
    "alpha": Quantity("slope", r"\alpha"),
    "v_pi": Quantity("half-wave drive", r"V_\pi"),
    "dark": Quantity("dark level"),
    "transfer": Quantity("transfer curve"),
    "extinction": Quantity("extinction ratio"),
    "rin": Quantity("relative intensity noise", unit="dB/Hz"),
    "clock_error_ppm": Quantity("clock error", unit="ppm"),
    # Reservoirs
    "gamma": Quantity("feedback weight", r"\gamma"),
    "zeta": Quantity("band half-width", r"\zeta"),
    "leak": Quantity("leak rate"),
    "ridge": Quantity("ridge penalty"),
    "washout": Quantity("washout", unit="steps"),
    "train": Quantity("training length", unit="steps"),
    "validation": Quantity("validation length", unit="steps"),
    "test": Quantity("test length", unit="steps"),
    "horizon": Quantity("forecast horizon", unit="steps"),
    "period": Quantity("period", unit="steps"),
    "node_count": Quantity("nodes"),
    "delay_nodes": Quantity("delay", unit="slots"),
    "highpass_frequency": Quantity("high-pass frequency"),
    "d_conductance": _define_variance("conductance noise", "G"),
    # Synapses and crossbars
    "d_write_a": _define_variance("additive write noise", "write,A", _SQUARED),
    "d_write_m": _define_variance("multiplicative write noise", "write,M"),
    "d_read_a": _define_variance("additive read noise", "read,A", _SQUARED),
    "d_read_m": _define_variance("multiplicative read noise", "read,M"),
    "d_phase": _define_variance("phase error", "phase", "rad²"),
    "d_splitter": _define_variance("splitter error", "splitter", "rad²"),
    "d_tuning": _define_variance("tuning error", "tuning", "linewidths²"),
    "stuck_off": Quantity("fraction of cells stuck off"),
    "stuck_on": Quantity("fraction of cells stuck on"),
    "off_level": Quantity("off/on ratio"),
    "clip_sigma": Quantity("weight clipping", unit="standard deviations"),
    "weight_bits": Quantity("weight resolution", unit="bits"),
    "max_conductance": Quantity("maximum conductance"),
    "max_pulses": Quantity("pulse limit"),
    "error_mean": Quantity("mean cell error"),
    "error_variance": Quantity("cell error variance"),
    "adc_bound": Quantity("ADC bound"),
    "factor": Quantity("weight error factor", "f"),
    "time": Quantity("time since programming", unit="s"),
    "loss": Quantity("tolerated loss"),
    "tuning_range": Quantity("tuning range", unit="linewidths"),
    "channel_spacing": Quantity("channel spacing", unit="linewidths"),
    "drop_loss": Quantity("drop loss", unit="dB"),
    "insertion_loss": Quantity("insertion loss", unit="dB"),
    "wavelength": Quantity("wavelength", unit="m"),
    "local_oscillator_power": Quantity("local oscillator power", unit="W"),
    # Metrics
    "mean_variance": Quantity("mean output variance"),
    "nmse": Quantity("NMSE"),
    "mse": Quantity("mean squared error"),
    "ser": Quantity("symbol error rate"),
    "snr": Quantity("SNR"),
    "capacity": Quantity("memory capacity"),
    "noise_free": Quantity("noise-free score"),
    "linear_filter": Quantity("score of a linear filter"),
    "fails_at": Quantity("first failing level"),
    "state_std": Quantity("standard deviation of the states"),
    "analog_fraction": Quantity("fraction of analog weights"),
    "critical_factors": Quantity("critical factor", "f"),
    "on_off_ratio": Quantity("on/off ratio"),
    "set_voltage": Quantity("set voltage", unit="V"),
    "reset_voltage": Quantity("reset voltage", unit="V"),
    "potentiation_voltage": Quantity("potentiation voltage", unit="V"),
    "depression_voltage": Quantity("depression voltage", unit="V"),
    "iv_loops": Quantity("I-V loops"),
    "lag_one": Quantity("lag-one autocorrelation"),
    "p_value": Quantity("p-value"),
}

EFFECTS = {
    "adc_bits": "ADC quantisation",
    "dac_bits": "DAC quantisation",
    "adc": "ADC error",
    "dac": "DAC quantisation",
    "weight_bits": "weight quantisation",
    "cell_levels": "cell quantisation",
    "dead_fraction": "dead neurons",
    "bandwidth": "bandwidth limit",
    "channel_spacing": "channel crosstalk",
    "noise_scale": "noise",
    "static_error_scale": "static error",
    "crosstalk_scale": "crosstalk",
    "nonlinearity_scale": "nonlinearity",
    "model_error_scale": "model error",
}
"""The sources of error that a budget names after a setting with another meaning."""

PREFIXES = {
    "gains_": "gain without {}",
    "losses_": "loss with only {}",
    "costs_": "cost of {}",
    "score_errors_": "score error from {}",
    "scores_": "score, {}",
    "without ": "without {}",
    "neuron_": "neuron {}",
    "channel_": "channel {}",
    "estimated_": "estimated {}",
    "mean_": "mean {}",
    "clean_": "clean {}",
}
"""Templates for the names that are composed of a prefix and another name."""

VALUES = {
    "mach_zehnder": "Mach-Zehnder",
    "mackey-glass": "Mackey-Glass",
    "santafe": "Santa Fe",
    "lorenz": "Lorenz",
    "gaussian": "Gaussian",
    "sin2": "sin²",
    "relu": "ReLU",
    "per_programming": "per programming",
    "per_read": "per read",
    "pcm": "PCM",
    "rram": "RRAM",
}
"""The values of settings that choose a task or a model."""
