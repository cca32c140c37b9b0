"""The tables derived from the noise terms' declarations, and each term's effect on its consumers."""

import dataclasses

import numpy as np
import pytest

import hwnoise as hw
from hwnoise.device.neuron_model import NOISE_TERMS, NeuronModel
from hwnoise.device.synapse_model import SynapseModel
from hwnoise.emulator.optical_link import OpticalLink
from hwnoise.physics.noise_terms import TERMS_BY_SETTING

RESERVOIR = hw.Reservoir(w_in=np.linspace(0.2, 1, 12), w_res=hw.ring_matrix(12), gamma=0.5)
INPUTS = np.linspace(-0.8, 0.8, 6)
NON_VARIANCE_SETTINGS = {
    "noise_table": {"noise_table_output": [0.0], "noise_table_variance": [0.01]},
    "dead_fraction": {"dead_fraction": 0.5},
    "bandwidth": {"bandwidth": 0.1},
    "dac_bits": {"dac_bits": 4},
    "adc_bits": {"adc_bits": 4},
}


def get_enabling_settings(term):
    return NON_VARIANCE_SETTINGS.get(term, {term: 0.01})


def test_every_variance_is_declared_as_a_term():
    assert {name for name in NeuronModel.model_fields if name.startswith("d_")} <= NOISE_TERMS.keys()


def test_signal_chain_terms_come_last():
    assert list(NOISE_TERMS)[-3:] == ["d_floor", "dac_bits", "adc_bits"]


@pytest.mark.parametrize("term", NOISE_TERMS)
def test_neutral_settings_disable_a_term(term):
    model = NeuronModel.parse(get_enabling_settings(term))
    assert model.list_active_terms() == [term]
    assert model.disable_terms(term) == NeuronModel()


@pytest.mark.parametrize("term", NOISE_TERMS)
def test_every_term_affects_the_emulator(term):
    actual, noise_free = (
        hw.open_device("linear", seed=1, **settings).neurons.start(1, 2, 12).run(RESERVOIR, INPUTS).outputs
        for settings in (get_enabling_settings(term), {})
    )
    assert not np.allclose(actual, noise_free)


@pytest.mark.parametrize("transfer", ["linear", "tanh"])
@pytest.mark.parametrize("term", NOISE_TERMS)
def test_theory_never_ignores_a_term(term, transfer):
    device = hw.open_device(transfer, seed=1, **get_enabling_settings(term))
    if TERMS_BY_SETTING[next(iter(NOISE_TERMS[term]))].theory is None:
        with pytest.raises(hw.InputError, match=f"does not model {term}"):
            hw.predict_noise(device, RESERVOIR, INPUTS)
        return
    actual = hw.predict_noise(device, RESERVOIR, INPUTS)
    noise_free = hw.predict_noise(hw.open_device(transfer), RESERVOIR, INPUTS)
    assert actual.variance.any() or not np.allclose(actual.mean, noise_free.mean, atol=1e-4)


def test_theory_rejects_a_term_declared_without_theory(monkeypatch):
    monkeypatch.setitem(TERMS_BY_SETTING, "d_m", dataclasses.replace(TERMS_BY_SETTING["d_m"], theory=None))
    with pytest.raises(hw.InputError, match="does not model d_m"):
        hw.predict_noise(hw.open_device("optical"), RESERVOIR, INPUTS)


def test_units_are_declared_on_optional_and_constrained_fields():
    units = NeuronModel.get_units() | SynapseModel.get_units() | OpticalLink.get_units()
    expected = {"d_a": "normalised²", "d_s": "normalised", "bandwidth": "Hz", "d_phase": "rad²", "load": "Ω"}
    assert expected.items() <= units.items()
    assert {units[name] for name in NeuronModel.model_fields if name.endswith("_time")} == {"s"}
