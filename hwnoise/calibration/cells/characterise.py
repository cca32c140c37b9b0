"""The entry points that characterise cells on a bench and from files."""

from os import PathLike
from pathlib import Path
from typing import Any, Unpack

from hwnoise.calibration.cells.acquisition import CharacterisationOptions, CharacterisationSettings
from hwnoise.calibration.cells.result import CellCharacterisation, load_base_twin
from hwnoise.core.errors import InputError
from hwnoise.core.keywords import expand_keywords
from hwnoise.core.validation import validate_array, validate_real
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource
from hwnoise.runfile.log import OutPath
from hwnoise.runfile.record import Plan


@expand_keywords(CharacterisationSettings)
def characterise_cells(
    device: Device, *, out: OutPath = None, **settings: Unpack[CharacterisationOptions]
) -> CellCharacterisation:
    """Measure I-V loops, pulse ramps, retention and endurance on an array bench. This overwrites the cells.

    Parameters
    ----------
    device : Device
        A bench whose file has an [array] table, or the virtual bench "sim:crossbar".
    out : str or path-like, optional
        A new HDF5 run file, to which the run is logged as it proceeds. Without it, the result is only in
        memory.
    **settings
        The keywords `cells`, `iv_loops`, `ramps`, `pulses`, `potentiation_voltage`, `depression_voltage`,
        `retention_times`, `cycles` and `twin`. `help(characterise_cells)` describes each.

    Returns
    -------
    CellCharacterisation
        The readings and their fitted `model`. Its `save` method writes the twin.

    Raises
    ------
    InputError
        If `device` has no access to cells, a setting is invalid, or a voltage exceeds the limits.

    Examples
    --------
    >>> import hwnoise as hw
    >>> with hw.open_device("sim:crossbar", seed=1) as bench:
    ...     run = hw.characterise_cells(bench, cells=[(0, 0)], ramps=1, pulses=20, retention_times=[])
    >>> run.get_readings("potentiation").shape
    (1, 21)
    """
    return CellCharacterisation.start(device, settings, out)


def characterise_files(
    *,
    iv: Any = None,
    potentiation: Any = None,
    depression: Any = None,
    retention: Any = None,
    endurance: Any = None,
    programming: Any = None,
    read_voltage: float | None = None,
    conductance: tuple[float, float] | None = None,
    twin: str | PathLike[str] | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    out: OutPath = None,
) -> CellCharacterisation:
    """Fit recorded measurements of cells. Each is a path, a data frame or an array [row, column].

    Parameters
    ----------
    iv : path-like, DataFrame or array_like, optional
        The voltage, and one column of currents per cell, in the order of acquisition.
    potentiation, depression : path-like, DataFrame or array_like, optional
        The readings during pulses that raise or lower the conductance, with one column per ramp and one row
        per pulse.
    retention : path-like, DataFrame or array_like, optional
        The time since programming, and one column per cell.
    endurance : path-like, DataFrame or array_like, optional
        The cycle count, and the readings of the two states.
    programming : path-like, DataFrame or array_like, optional
        The target and the stored value of each write.
    read_voltage : float, optional
        The voltage at which currents were read, in volts. It converts them to conductances, and `iv` requires
        it.
    conductance : (float, float), optional
        The readings at the levels 0 and 1, in siemens if they have a unit. The default is those of `twin`, or
        else the range of the data.
    twin : str or path-like, optional
        An array's twin, whose content the new twin includes.
    decimal : {".", ","}, optional
        The decimal mark of a text file. It is needed only if the file is ambiguous.
    sheet : str, optional
        The worksheet of a workbook. It is needed only if several sheets contain numbers.
    out : str or path-like, optional
        A new HDF5 run file in which to store the result. Without it, the result is only in memory.

    Returns
    -------
    CellCharacterisation
        The readings and their fitted `model`. Its `save` method writes the twin.

    Raises
    ------
    InputError
        If no measurement is passed, or one cannot be read or fitted.

    Examples
    --------
    >>> import numpy as np
    >>> import hwnoise as hw
    >>> ramps = np.random.default_rng(0).normal(1 - np.exp(-np.arange(50) / 20), 0.01, (4, 50)).T
    >>> fit = hw.characterise_files(potentiation=ramps, depression=1 - ramps)
    >>> fit.save("cells.toml").name
    'cells.toml'
    """
    from hwnoise.calibration.cells.files import CellFiles  # imports pandas

    if read_voltage is not None and not validate_real("read_voltage", read_voltage):
        raise InputError("read_voltage must not be 0.")
    if conductance is not None:
        bounds = validate_array("conductance", conductance)
        if bounds.shape != (2,) or not 0 <= bounds[0] < bounds[1]:
            raise InputError(
                f"conductance must be two increasing numbers of zero or more, not {conductance}."
            )
        conductance = float(bounds[0]), float(bounds[1])
    files, base = CellFiles(read_voltage, decimal, sheet), load_base_twin(twin, conductance)
    sources = {
        "iv": (iv, files.add_loops),
        "potentiation": (potentiation, files.add_ramps),
        "depression": (depression, files.add_ramps),
        "retention": (retention, files.add_retention),
        "endurance": (endurance, files.add_endurance),
        "programming": (programming, files.add_programming),
    }
    names = []
    for role, (source, add_source) in sources.items():
        if source is not None:
            add_source(role, source)
            names.append(Path(source).name if isinstance(source, str | PathLike) else role)
    if not names:
        raise InputError(f"Pass at least one of {', '.join(sources)}.")
    if base and base["array"].get("conductance"):
        conductance, unit = base["array"]["conductance"], base["array"].get("unit", "S")
        if files.unit not in (None, unit):
            raise InputError(
                f"The readings have the unit {files.unit}, but {twin} has {unit}; "
                "state the unit in each header, and pass read_voltage for currents."
            )
    settings = {
        "conductance": conductance or files.estimate_range(),
        "unit": files.unit or "S",
        "read_voltage": read_voltage,
        "twin": base,
    }
    device, plan = Device(", ".join(names), "file", KeySource(0)), Plan(settings, files.arrays, {}, 1)
    result = CellCharacterisation.run(device, plan)
    if result.notes:
        raise InputError(result.notes[0])
    return result if out is None else CellCharacterisation.run(device, plan, out)
