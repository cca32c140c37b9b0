"""`hwnoise bench`: list, init, check and serve."""

import contextlib
import time
from pathlib import Path
from typing import Annotated, Literal

import typer

from hwnoise.cli.options import JsonOption, SeedOption, SetOption, parse_settings
from hwnoise.cli.output import print_json, print_line, print_tables
from hwnoise.core.errors import InputError

commands = typer.Typer()


def _write_new_file(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path} already exists, and a bench file is never overwritten.") from None
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


@commands.command("list")
def list_resources(
    visa: Annotated[
        Literal["pyvisa-py", "vendor"],
        typer.Option(help="The VISA library: pyvisa-py, or a vendor's that is installed."),
    ] = "pyvisa-py",
    as_json: JsonOption = False,
) -> None:
    """Show the resources that VISA and pyserial report. VISA may search the local network for them."""
    from hwnoise.drivers.transport.discovery import (
        list_serial_ports,
        list_unavailable_transports,
        list_visa_resources,
    )
    from hwnoise.runfile.tables import Table

    resources, ports = list_visa_resources(visa), list_serial_ports()
    for transport, reason in list_unavailable_transports(visa).items():
        typer.echo(f"{transport} is unavailable: {reason}", err=True)
    if as_json:
        print_json({"visa": resources, "serial": ports})
        return
    rows = [("VISA", name, "") for name in resources] + [("serial", *port) for port in ports.items()]
    if rows:
        print_tables([Table("Resources", ("backend", "address", "description"), rows)])
    else:
        typer.echo("VISA and pyserial report no resources.")
    typer.echo("A LAN instrument need not be listed: its address is TCPIP0::<host>::5025::SOCKET.")


@commands.command("init")
def create_bench_file(
    file: Annotated[Path, typer.Argument(help="The new bench file.")] = Path("bench.toml"),
    source: Annotated[
        str, typer.Option(help="The name of the source instrument's driver.")
    ] = "keysight_33500",
    meter: Annotated[str | None, typer.Option(help="The meter's driver, unless the source measures.")] = None,
) -> None:
    """Write a commented bench file."""
    from hwnoise.drivers.bench.template import render_bench_file

    _write_new_file(file, render_bench_file(source, meter))
    print_line(f"Wrote {file}. Fill in its addresses and limits, then run: hwnoise bench check {file}")


@commands.command("check")
def check_bench(
    file: Annotated[Path, typer.Argument(help="A bench file.")], as_json: JsonOption = False
) -> None:
    """Test a bench file: identify and configure its instruments, without switching any output."""
    from hwnoise.core.settings import read_toml
    from hwnoise.drivers.bench.builder import connect_station
    from hwnoise.runfile.tables import Table

    with connect_station(str(file), read_toml(file), {}) as (_, station):
        description = station.describe_setup()
        controls = {name: (control.read_value(), control) for name, control in station.controls.items()}
    if as_json:
        states = {
            name: item.describe_state() | {"read_back": value} for name, (value, item) in controls.items()
        }
        print_json({"origin": station.origin, **description, "controls": states})
        return
    rows = [(role, *entry) for role, entries in station.read_back.items() for entry in entries.items()]
    rows += [("control", name, f"{value:g} {item.settings.unit}") for name, (value, item) in controls.items()]
    identities = Table("Instruments", ("name", "identity"), list(description["instruments"].items()))
    print_tables([Table("Settings read back", ("name", "setting", "value"), rows), identities])
    print_line(f"{file} works: a {station.origin} in {station.mode_name} mode. No output was switched.")


@commands.command("serve")
def serve_bench(
    name: Annotated[str, typer.Argument(help="A virtual bench, such as sim:optical.")],
    bench_file: Annotated[Path | None, typer.Option(help="Also write this new bench file.")] = None,
    seed: SeedOption = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Serve a virtual bench's instruments on loopback ports, until interrupted."""
    import tomli_w

    from hwnoise.device.keys import KeySource
    from hwnoise.virtual.benches import serve

    full_name = f"sim:{name.lower().removeprefix('sim:')}"
    with serve(full_name, KeySource(seed), parse_settings(assignments)) as bench:
        if bench_file is not None:
            # A client in another process uses the wall clock, on which step_time would only add delay.
            bench.file.get("neurons", {}).pop("step_time", None)
            _write_new_file(bench_file, tomli_w.dumps(bench.file))
        instruments = {key: bench.file["instruments"][key]["address"] for key in bench.control_endpoints}
        control_names = {control["instrument"] for control in bench.file.get("controls", {}).values()}
        resources = {role: bench.file[role]["address"] for role in bench.endpoints}
        resources |= {key: address for key, address in instruments.items() if key not in control_names}
        if as_json:
            print_json({"resources": resources, "instruments": instruments})
        else:
            for role, address in (resources | instruments).items():
                typer.echo(f"{role}: {address}")
        typer.echo("Serving virtual instruments; press Ctrl-C to stop.", err=True)
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                time.sleep(3600)
