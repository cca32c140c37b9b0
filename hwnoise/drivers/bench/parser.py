"""Validation of a bench file of format 1 or 2, without connecting to an instrument."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from hwnoise.core.entry_points import list_entry_points, load_entry_point
from hwnoise.core.error_location import prefix_errors
from hwnoise.core.errors import InputError
from hwnoise.core.settings import Settings
from hwnoise.core.validation import build_unknown_name_error
from hwnoise.device.mitigation import Mitigation
from hwnoise.drivers.bench.element_bench import ElementBench
from hwnoise.drivers.bench.kind import BenchKind, InstrumentSpec
from hwnoise.drivers.bench.station import Role
from hwnoise.drivers.bench_file import FORMAT_VERSION, BenchFile, Limits
from hwnoise.drivers.controls.ramped import RampedControl
from hwnoise.drivers.registry import load_driver_class
from hwnoise.drivers.roles import BenchContext, Instrument

if TYPE_CHECKING:
    from hwnoise.drivers.controls.template import TemplateControlSettings

Table = dict[str, Any]
_FORMAT_1_ENTRIES = {"format", "version", "limits", "source", "meter", "neurons", "synapses"}
_ADDRESS_KEYS = ("address", "prologix_gpib")


class _CommonTables(Settings):
    """The entries of every bench file. The other tables belong to its `BenchKind`."""

    format: Literal["hwnoise-bench"]
    version: Literal[1, 2]
    guard: bool = True
    limits: Limits
    source: Table | None = None
    """Short for [instruments.source]."""
    meter: Table | None = None
    """Short for [instruments.meter]."""
    instruments: dict[str, Table] = Field(default_factory=dict)
    controls: dict[str, Table] = Field(default_factory=dict)


@dataclass(frozen=True)
class BenchSpec:
    """A validated bench file."""

    kind: BenchKind
    limits: Limits
    instruments: dict[str, InstrumentSpec]
    controls: dict[str, TemplateControlSettings]
    has_guard: bool

    def connect_instrument(self, name: str, context: BenchContext) -> Any:
        spec = self.instruments[name]
        return spec.driver_class(spec.label, spec.settings, copy.replace(context, limits=spec.limits))

    def create_control(self, name: str, host: Instrument) -> RampedControl:
        from hwnoise.drivers.controls.template import TemplateControl

        return TemplateControl(self.controls[name], host)  # type: ignore[arg-type]


def parse_kind(content: Table) -> BenchKind:
    """Validate the tables of `content` that define its kind of bench."""
    tables = {name: table for name, table in content.items() if name not in _CommonTables.model_fields}
    kind_names = list_entry_points("bench_kind")
    kinds = [load_entry_point("bench_kind", name, type) for name in tables if name in kind_names]
    # A kind may extend another, so the one that accepts the most tables is selected.
    kind_type: type[BenchKind] = max(
        kinds, key=lambda kind: len(tables.keys() & kind.model_fields), default=ElementBench
    )
    if unknown_names := [name for name in tables if name not in kind_type.model_fields]:
        valid_names = [*_CommonTables.model_fields, *kind_type.model_fields, *([] if kinds else kind_names)]
        raise build_unknown_name_error("setting", unknown_names[0], valid_names)
    return kind_type.parse(tables)


def _parse_tables(content: Table) -> tuple[_CommonTables, BenchKind]:
    if content.get("format") != "hwnoise-bench":
        actual = f"format = {content['format']!r}" if "format" in content else "no format"
        raise InputError(f'A bench file must begin with format = "hwnoise-bench", but this has {actual}.')
    if isinstance(version := content.get("version"), int) and version > FORMAT_VERSION:
        raise InputError(f"This bench file has version {version}, which needs a newer hwnoise.")
    kind = parse_kind(content)
    common = _CommonTables.parse(
        {name: content[name] for name in content.keys() & _CommonTables.model_fields}
    )
    if common.version == 1 and (new_names := sorted(content.keys() - _FORMAT_1_ENTRIES)):
        raise InputError(f"{new_names[0]} needs version = 2, but the file has version = 1.")
    return common, kind


def _apply_overrides(content: Table, overrides: Table) -> tuple[_CommonTables, BenchKind]:
    """Validate `content`, first as it is and then with `overrides` applied."""
    common, kind = _parse_tables(content)
    tables = kind.list_overridable_settings()
    if conflicts := [name for name in common.controls if name in {*tables, *Mitigation.model_fields, "seed"}]:
        raise InputError(f"The control {conflicts[0]} has the name of another setting; rename it.")
    if invalid_names := [name for name in common.controls if not name.isidentifier()]:
        raise InputError(f"A control's name must be an identifier, not {invalid_names[0]!r}.")
    content = copy.deepcopy(content)
    for name, value in overrides.items():
        if name in common.controls:
            content["controls"][name]["value"] = value
        elif name in tables:
            content[tables[name]] = (content.get(tables[name]) or {}) | {name: value}
        else:
            raise build_unknown_name_error("setting", name, [*tables, *common.controls])
    return _parse_tables(content) if overrides else (common, kind)


def _collect_instrument_tables(content: Table, common: _CommonTables) -> dict[str, Table]:
    tables = {name: content[name] for name in ("source", "meter") if content.get(name) is not None}
    for name in common.instruments:
        if name in tables or not name.isidentifier():
            raise InputError(f"An instrument's name must be a unique identifier, not {name!r}.")
    return tables | common.instruments


def _parse_instrument(name: str, table: Table, role: Role, limits: Limits) -> InstrumentSpec:
    entries = dict(table)
    driver_class = load_driver_class(driver := str(entries.pop("driver", "")), role)
    if "limits" in entries:
        with prefix_errors("limits"):
            limits = Limits.parse(entries.pop("limits"))
    location = f" at {str(table['address']).strip()}" if "address" in table else ""
    settings = driver_class.settings_type.parse(entries)
    return InstrumentSpec(role, driver_class, settings, limits, table, f"the {name} ({driver}{location})")


def _parse_control(table: Table, specs: Mapping[str, InstrumentSpec]) -> TemplateControlSettings:
    # Deferred, because a bench without SCPI instruments does not need pyvisa.
    from hwnoise.drivers.controls.template import TemplateControlSettings
    from hwnoise.drivers.instruments.scpi import ScpiInstrument

    settings = TemplateControlSettings.parse(table)
    if settings.instrument not in specs:
        raise build_unknown_name_error("instrument", settings.instrument, specs)
    if not issubclass(specs[settings.instrument].driver_class, ScpiInstrument):
        raise InputError(f"instrument={settings.instrument!r} does not accept SCPI commands.")
    return settings


def _check_instruments(kind: BenchKind, specs: dict[str, InstrumentSpec], used_names: list[str]) -> None:
    names_by_address: dict[str, str] = {}
    for name, spec in specs.items():
        address = repr([spec.table.get(key) for key in _ADDRESS_KEYS])
        if "address" in spec.table and (other := names_by_address.setdefault(address, name)) != name:
            hint = "omit [meter] if the source measures" if name == "meter" else "use one name for both"
            raise InputError(f"[{other}] and [{name}] have the same address; {hint}.")
    kind.check_instruments(specs)
    sources = [spec for spec in specs.values() if spec.role == "source"]
    for spec in sources:
        driver, has_compliance = spec.table["driver"], spec.driver_class.has_compliance(spec.settings)
        if has_compliance and spec.limits.compliance is None:
            raise InputError(
                f"limits.compliance is missing: set the maximum amperes for the {driver} source."
            )
        if spec.limits.compliance and not has_compliance:
            raise InputError(f"This {driver} source cannot enforce limits.compliance; use a series resistor.")
    meter_table = next((specs[name].table for name in used_names if specs[name].role != "source"), None)
    for spec in specs.values():
        source_table = (sources[0] if sources and spec.role != "source" else spec).table
        timing, cells = kind.get_timing(spec.limits), kind.get_cell_settings()
        file = BenchFile(spec.limits, source_table, meter_table, timing, cells)
        spec.driver_class.check_bench(spec.settings, file)


def parse_bench(name: str, content: Table, overrides: Table) -> BenchSpec:
    """Validate the bench file `name`, with the device settings `overrides` applied."""
    with prefix_errors(name):
        common, kind = _apply_overrides(content, overrides)
        tables = _collect_instrument_tables(content, common)
        roles = kind.assign_roles(list(tables))
        if missing_names := [instrument for instrument in roles if instrument not in tables]:
            raise InputError(
                f"The instrument {missing_names[0]} is missing: add [instruments.{missing_names[0]}]."
            )
    specs, controls = {}, {}
    for key, table in tables.items():
        with prefix_errors(f"{name}, [{f'instruments.{key}' if key in common.instruments else key}]"):
            specs[key] = _parse_instrument(key, table, roles.get(key, "instrument"), common.limits)
    for key, table in common.controls.items():
        with prefix_errors(f"{name}, [controls.{key}]"):
            controls[key] = _parse_control(table, specs)
    with prefix_errors(name):
        _check_instruments(kind, specs, list(roles))
    return BenchSpec(kind, common.limits, specs, controls, common.guard)
