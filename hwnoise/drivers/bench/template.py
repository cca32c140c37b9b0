"""The commented bench file that `hwnoise bench init` writes, from the drivers' `BenchTemplate`."""

import re

from hwnoise.drivers.bench_file import FORMAT_VERSION
from hwnoise.drivers.registry import load_driver_class
from hwnoise.drivers.roles import Meter, Sweeper

_DEFAULT_METER = "keysight_infiniivision"
_SWEEP_SLOT_TIME = 2e-3


def render_bench_file(source: str, meter: str | None) -> str:
    """Return the file for these drivers. `meter` defaults to the source if it measures, or else a scope."""
    source_class = load_driver_class(source, "source")
    template = meter_template = source_class.template
    slot_time, meter_table = _SWEEP_SLOT_TIME if issubclass(source_class, Sweeper) else template.slot_time, ""
    if meter is not None or template.needs_meter or not issubclass(source_class, Meter):
        meter = _DEFAULT_METER if meter is None else meter
        meter_template = load_driver_class(meter, "meter").template
        meter_table = f'[meter]\ndriver = "{meter}"\n{meter_template.table.strip()}\n\n'
        slot_time = max(template.slot_time, meter_template.slot_time)
    compliance = f"compliance = {template.compliance}  # the maximum amperes\n" if template.compliance else ""
    text = f"""\
# Fill in the addresses and your device's limits, then run: hwnoise bench check FILE
format = "hwnoise-bench"
version = {FORMAT_VERSION}

[limits]  # the maximum ratings of the device under test; no level beyond them is sent
output = {list(template.output)}  # volts
{compliance}
[source]
driver = "{source}"
{template.table.strip()}

{meter_table}[neurons]
drive = {list(template.output)}  # volts for the normalised drives -1 and 1
response = [0.0, {meter_template.full_scale}]  # readings for the normalised responses 0 and 1
slot_time = {slot_time}  # seconds per neuron; several times the slowest time constant
guard_slots = 4  # slots at the rest level between repeats
dark = false  # true if no signal reaches the meter while the source is off

# [synapses]  # store weights as transmissions of the same element
# cell = "transmission"

# [instruments.laser]  # any further SCPI instrument
# driver = "scpi"
# address = "GPIB0::20::INSTR"
# model = "MODEL"

# [controls.laser_power]  # a setting that is ramped, logged and can be swept
# instrument = "laser"
# set = "SOUR:POW {{value}}"
# get = "SOUR:POW?"
# limits = [0.0, 0.01]
# safe = 0.0  # the value after any shutdown
# value = 0.005
"""
    return re.sub(r"(?m)^(.*?)  # ", lambda match: f"{match[1]:<26}  # ", text)
