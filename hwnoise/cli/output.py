"""Results go to standard output; progress and messages go to standard error."""

import contextlib
import json
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import typer

from hwnoise.core.formatting import replace_control_characters

if TYPE_CHECKING:
    from hwnoise.runfile.result import Result
    from hwnoise.runfile.tables import Table


def print_line(text: str, *, to_stderr: bool = False) -> None:
    typer.echo(replace_control_characters(text), err=to_stderr)


def print_json(value: Any) -> None:
    from hwnoise.runfile.tables import to_json

    typer.echo(json.dumps(to_json(value), allow_nan=False))


def print_tables(tables: Iterable[Table]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table as RichTable

    from hwnoise.runfile.tables import format_cell

    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    for table in tables:
        console.print(replace_control_characters(table.title), style="bold", soft_wrap=True)
        rich_table = RichTable(box=box.SIMPLE_HEAD, show_edge=False)
        for column in table.columns:
            rich_table.add_column(replace_control_characters(column), overflow="fold")
        for row in table.rows:
            rich_table.add_row(*(replace_control_characters(format_cell(cell)) for cell in row))
        console.print(rich_table, "")


def print_result(result: Result, as_json: bool) -> None:
    if as_json:
        print_json(result.to_json())
        return
    print_tables(result.tables())
    for line in (*result.caveats, f"Source: {result.source}."):
        print_line(line)


@contextlib.contextmanager
def show_progress() -> Iterator[None]:
    """Show the progress of every run inside the block: a bar on a terminal, else a line every 5 s."""
    from rich.console import Console
    from rich.progress import Progress

    from hwnoise.runfile.progress import watch_progress

    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
    task = bar.add_task("starting", total=None)
    last_print_time = time.monotonic()

    def update_progress(kind: str, done_count: int, total_count: int) -> None:
        nonlocal last_print_time
        if console.is_terminal:
            bar.update(task, description=kind, completed=done_count, total=total_count)
        elif time.monotonic() - last_print_time > 5:
            last_print_time = time.monotonic()
            typer.echo(f"{kind}: {done_count} of {total_count} blocks", err=True)

    with bar if console.is_terminal else contextlib.nullcontext(), watch_progress(update_progress):
        yield
