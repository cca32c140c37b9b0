"""The command reference, generated from the command line's definition."""

import inspect
from collections.abc import Iterator
from typing import Any

import typer
from markdown_tables import escape_text, format_table

from hwnoise.cli.app import app

_INTRODUCTION = """\
# Commands

`hwnoise COMMAND --help` prints the same text as this page. If the `hwnoise` program is not on your
`PATH`, run `python -m hwnoise` instead. A command that refuses its input exits with status 2, and one
whose instrument fails exits with status 1. The option `--set KEY=VALUE` takes any [device
setting](device-settings.md)."""


def _list_commands(command: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield " ".join(path), command
        return
    for name, subcommand in command.commands.items():
        yield from _list_commands(subcommand, (*path, name))


def _describe_parameter(parameter: Any, context: Any) -> list[str]:
    syntax, _ = parameter.get_help_record(context)
    default = parameter.default
    if parameter.required:
        default_text = "required"
    else:
        default_text = "" if default is None or default is False else f"`{default}`"
    return [f"`{syntax}`", default_text, escape_text(parameter.help or "")]


def _render_command(name: str, command: Any) -> str:
    context = command.context_class(command, info_name=name)
    parameters = [
        parameter
        for parameter in command.get_params(context)
        if parameter.name != "help" and not parameter.hidden
    ]
    parameters.sort(key=lambda parameter: parameter.param_type_name != "argument")
    rows = [_describe_parameter(parameter, context) for parameter in parameters]
    parts = [
        f"## {name}",
        f"```text\n{name} {' '.join(command.collect_usage_pieces(context))}\n```",
        *map(escape_text, inspect.cleandoc(command.help).split("\n\n")),
    ]
    return "\n\n".join([*parts, format_table(["Parameter", "Default", "Meaning"], rows)] if rows else parts)


def render_commands() -> str:
    commands = dict(_list_commands(typer.main.get_command(app), ("hwnoise",)))
    rows = [
        [f"[`{name}`](#{name.replace(' ', '-')})", escape_text(command.help.split("\n\n")[0])]
        for name, command in commands.items()
    ]
    sections = [_render_command(name, command) for name, command in commands.items()]
    return "\n\n".join([_INTRODUCTION, format_table(["Command", "Purpose"], rows), *sections]) + "\n"
