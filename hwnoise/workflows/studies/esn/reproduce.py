"""`hwnoise reproduce esn`: the paper's figures, their run files and its claims, written to one directory."""

import os
from dataclasses import replace
from functools import partial

from hwnoise.core.errors import InputError
from hwnoise.device.device import Device
from hwnoise.device.keys import KeySource
from hwnoise.device.modelled_neurons import require_model
from hwnoise.plotting.options import FigureOptions, FigureSize
from hwnoise.plotting.saving import save_figure
from hwnoise.runfile.tables import Table
from hwnoise.workflows.devices import open_device
from hwnoise.workflows.output_directory import prepare_output_directory, write_table
from hwnoise.workflows.studies.esn.claims import judge_claims
from hwnoise.workflows.studies.esn.figures import FIGURES
from hwnoise.workflows.studies.esn.measurements import PAPER, SMALL, EsnStudy, run_study
from hwnoise.workflows.studies.verdicts import tabulate_claims

_CLAIMS_FILENAME = "claims.csv"


def tabulate_verdicts(study: EsnStudy) -> Table:
    return tabulate_claims("The paper's claims", study.claims)


def reproduce_esn(
    out: str | os.PathLike[str],
    *,
    device: Device | None = None,
    twin: Device | str | os.PathLike[str] | None = None,
    seed: int | None = None,
    figure_size: FigureSize = None,
    dpi: int | None = None,
) -> EsnStudy:
    """Repeat Moskvitin and Semenova's study of noise in a linear reservoir, and test its claims.

    Parameters
    ----------
    out : str or path-like
        The directory that receives the figures, the table of claims and the run files.
    device : Device, optional
        A device with 30 neurons or more, on which a smaller study is run: 21 runs of 10,000 network steps
        each, or 210,000 frames of a parallel bench. By default the paper's noise is emulated.
    twin : Device, str or path-like, optional
        A twin of `device`, or its file. A bench has no model, so its figures show theory only if a twin
        supplies one.
    seed : int, optional
        The seed of the emulated noise. By default one is drawn. With `device`, that device's seed is used.
    figure_size : str, float or (float, float), optional
        The width, or the width and the height, of every figure: a string such as "86mm" or "7x4in", or
        numbers in inches. By default the figures have a size for the screen.
    dpi : int, optional
        The resolution of the figures, in dots per inch. The default is 300 with `figure_size`, and otherwise
        130.

    Returns
    -------
    EsnStudy
        The `claims`, and the `runs` and their `theory` by case. Printing it shows the verdicts.

    Raises
    ------
    InputError
        If `device` has too few neurons, or `twin` is passed without `device`.
    RunFileError
        If `out` already holds a study.

    Examples
    --------
    >>> import hwnoise as hw
    >>> study = hw.reproduce_esn("esn-study", seed=1)  # doctest: +SKIP
    """
    FigureOptions.parse(figure_size, dpi)
    if device is not None:
        if not isinstance(device, Device):
            raise InputError(
                f"device must be an open device, not {device!r}; pass the result of open_device."
            )
        device.neurons.check_neuron_count(SMALL.n)  # raises before the directory is created
    if twin is not None:
        if device is None:
            raise InputError("twin requires device: a twin supplies the theory for that device's runs.")
        if not isinstance(twin, Device):
            twin = open_device(twin)
            twin.close()  # An emulator needs no open resource, and a bench passed by mistake must disconnect.
        require_model(twin.neurons).check_neuron_count(SMALL.n)
    seed = KeySource(seed).seed if device is None else device.keys.seed
    directory = prepare_output_directory(out, (_CLAIMS_FILENAME, *FIGURES))
    cases = (PAPER if device is None else SMALL).list_cases()
    run_directory = prepare_output_directory(directory / "runs", (case.filename for case in cases))
    study = run_study(run_directory, seed, device, twin)
    study = replace(study, claims=judge_claims(study))
    write_table(tabulate_verdicts(study), directory / _CLAIMS_FILENAME)
    for name, draw in FIGURES.items():
        save_figure(partial(draw, study), directory / name, size=figure_size, dpi=dpi)
    return study
