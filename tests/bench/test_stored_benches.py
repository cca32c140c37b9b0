"""Bench files of every kind that a release accepted. Every later release must accept them."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w

import hwnoise as hw
from hwnoise.core.entry_points import list_entry_points, load_entry_point
from hwnoise.drivers.bench.parser import parse_bench

STORED_DIRECTORY = Path(__file__).with_name("stored")


def parse_stored_bench(path):
    """Validate the file without connecting. Each empty address becomes a distinct placeholder."""
    first, *rest = path.read_text("utf-8").split('address = ""')
    text = first + "".join(f'address = "GPIB0::{index}::INSTR"{part}' for index, part in enumerate(rest, 1))
    return parse_bench(path.name, tomllib.loads(text), {})


def test_every_kind_of_bench_has_a_valid_stored_file():
    kinds = {load_entry_point("bench_kind", name, type) for name in list_entry_points("bench_kind")}
    stored_kinds = {type(parse_stored_bench(path).kind) for path in STORED_DIRECTORY.glob("*.toml")}
    assert stored_kinds == {kind for kind in kinds if kind.__module__.startswith("hwnoise.")}


@pytest.mark.parametrize(("kind", "node_count"), [("delay_loop", 5), ("electrodes", 3)])
def test_a_stored_reservoir_bench_records_states(kind, node_count, start_virtual_bench, tmp_path):
    bench = start_virtual_bench(f"sim:{kind}", has_stale_settings=False, node_count=node_count)
    content = tomllib.loads((STORED_DIRECTORY / f"bench_{kind}.toml").read_text("utf-8"))
    for name, table in content["instruments"].items():
        table["address"] = bench.file["instruments"][name]["address"]
    (path := tmp_path / "bench.toml").write_text(tomli_w.dumps(content))
    with hw.open_device(path) as device:
        states = hw.record_states(device, np.linspace(0, 1, 20)).states
    assert states.shape == (1, 20, node_count)
    assert np.ptp(states, axis=1).max() > 0.02
