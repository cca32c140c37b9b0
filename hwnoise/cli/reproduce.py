"""`hwnoise reproduce`: esn and lenet."""

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from hwnoise.cli.options import (
    DpiOption,
    FigureSizeOption,
    JsonOption,
    SeedOption,
    SetOption,
    open_named_device,
)
from hwnoise.cli.output import print_json, print_line, print_tables, show_progress
from hwnoise.cli.weights import DataOption, LabelsOption, LimitOption
from hwnoise.core.errors import InputError

commands = typer.Typer()


@commands.command("esn")
def reproduce_esn_paper(
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The directory for figures, claims and run files.")
    ],
    device: Annotated[
        str | None, typer.Option(help="Run a smaller version with this device's noise.")
    ] = None,
    twin: Annotated[str | None, typer.Option(help="A bench's twin, whose theory is drawn.")] = None,
    seed: SeedOption = None,
    assignments: SetOption = None,
    figure_size: FigureSizeOption = None,
    dpi: DpiOption = None,
    as_json: JsonOption = False,
) -> None:
    """Regenerate the paper on noise in a linear echo state network, and test its claims."""
    from hwnoise.workflows.studies.esn.reproduce import reproduce_esn, tabulate_verdicts

    if assignments and device is None:
        raise InputError(f"--set needs --device; the paper's settings are fixed, including {assignments[0]}.")
    with ExitStack() as stack, show_progress():
        neuron_device, twin_device = (
            None if name is None else stack.enter_context(open_named_device(name, seed, settings))
            for name, settings in ((device, assignments), (twin, None))
        )
        study = reproduce_esn(
            out, device=neuron_device, twin=twin_device, seed=seed, figure_size=figure_size, dpi=dpi
        )
    origin = next(iter(study.runs.values())).origin
    if as_json:
        print_json({"origin": origin, "seed": study.seed, "claims": list(map(asdict, study.claims))})
        return
    print_tables([tabulate_verdicts(study)])
    print_line(f"Source: {origin}, seed {study.seed}. The figures and run files are in {out}.")


@commands.command("lenet")
def reproduce_lenet_essay(
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The directory for figures, tables and run files.")
    ],
    data: DataOption = None,
    labels: LabelsOption = None,
    limit: LimitOption = None,
    trials: Annotated[int, typer.Option(help="The number of programmings of each layer.")] = 10,
    loss: Annotated[float, typer.Option(help="The drop in accuracy by which layers are ranked.")] = 0.05,
    seed: SeedOption = None,
    figure_size: FigureSizeOption = None,
    dpi: DpiOption = None,
    as_json: JsonOption = False,
) -> None:
    """Regenerate the essay on perturbing LeNet's weights, and test its claims."""
    from hwnoise.workflows.studies.lenet.reproduce import (
        REPORT_FILENAME,
        build_summary_tables,
        reproduce_lenet,
        summarize_study,
    )

    with show_progress():
        study = reproduce_lenet(
            out,
            data=data,
            labels=labels,
            limit=limit,
            trials=trials,
            loss=loss,
            seed=seed,
            figure_size=figure_size,
            dpi=dpi,
        )
    if as_json:
        print_json(summarize_study(study))
        return
    print_tables(build_summary_tables(study))
    print_line(f"Source: emulator, seed {study.seed}. The figures and {REPORT_FILENAME} are in {out}.")
