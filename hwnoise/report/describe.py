"""Tables of a run's metadata: its provenance, settings, device, events and arrays."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from hwnoise.runfile.result import Result
from hwnoise.runfile.tables import Cell, Table

_MAX_LIST_LENGTH = 12


def describe_run(result: Result) -> list[Table]:
    """Return the non-empty metadata tables of `result`."""
    record, hidden_names = result.record, result.internal_settings
    dropped_count = record.event_count - len(record.events)
    properties = {
        "file": record.path.name if record.path else None,
        "kind": record.kind,
        "status": f"{result.status}, {record.done.sum():,} of {len(record.done):,} blocks",
        "source": result.source,
        "started": _format_time(datetime.fromisoformat(record.created).timestamp()),
        "last block": _format_time(record.updated) if record.updated > 0 else None,
        "dropped events": f"{dropped_count:,}" if dropped_count > 0 else None,
        "software": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
    }
    settings = {name: value for name, value in record.settings.items() if name not in hidden_names}
    tables = [
        Table("Run", ("property", "value"), list(_flatten_mapping(properties))),
        Table("Settings", ("setting", "value"), list(_flatten_mapping(settings))),
        Table("Device", ("property", "value"), list(_flatten_mapping(_strip_recipe(record.device)))),
        Table("Events", ("time", "event"), [(_format_time(time), text) for time, text in record.events]),
        Table("Arrays", ("name", "dimensions", "unit", "description"), list(_describe_arrays(result))),
    ]
    return [table for table in tables if table.rows]


def _strip_recipe(device: Mapping[str, Any]) -> dict[str, Any]:
    """Reduce the recipe to the user's settings; the description duplicates its other entries."""
    properties = {name: value for name, value in device.items() if name not in ("recipe", "members")}
    properties["user settings"] = (device.get("recipe") or {}).get("settings")
    for name, member in device.get("members", {}).items():
        properties[f"{name}, base settings"] = _strip_recipe(member) | {"name": None, "seed": None}
    return properties


def _format_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def _flatten_mapping(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[Cell, Cell]]:
    """Yield a row per entry. A mapping without nested mappings is one row, to keep a bench's table short."""
    for name, value in _drop_empty(values).items():
        if not isinstance(value, Mapping):
            yield f"{prefix}{name}", _format_value(value)
        elif name == "instruments" or any(isinstance(entry, Mapping) for entry in value.values()):
            yield from _flatten_mapping(value, f"{prefix}{name} > ")
        elif _drop_empty(value):
            yield f"{prefix}{name}", _format_value(value)[1:-1]


def _drop_empty(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None and value != []}


def _format_value(value: Any) -> str:
    if isinstance(value, Mapping):
        entries = (f"{name} = {_format_value(entry)}" for name, entry in _drop_empty(value).items())
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list):
        if len(value) > _MAX_LIST_LENGTH:
            first, second, last = map(_format_value, (value[0], value[1], value[-1]))
            return f"[{first}, {second}, ..., {last}] ({len(value):,} values)"
        return f"[{', '.join(map(_format_value, value))}]"
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _describe_arrays(result: Result) -> Iterator[tuple[Cell, ...]]:
    for name, array in result.record.arrays.items():
        label = result.record.labels[name]
        dims = ", ".join(f"{dim} {size:,}" for dim, size in zip(label.dims, array.shape, strict=True))
        yield name, dims, "" if label.unit == "1" else label.unit, label.description
