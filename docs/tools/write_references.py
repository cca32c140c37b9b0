"""Writes the generated pages of docs/reference. With `--check`, fails if one is out of date instead."""

import argparse
import sys
from pathlib import Path

from api_reference import render_index
from command_reference import render_commands
from settings_reference import render_settings

_DIRECTORY = Path(__file__).parents[1] / "reference"
_HEADER = "<!-- Generated from the code by docs/tools/write_references.py. -->\n\n"
_RENDERERS = {"api.md": render_index, "commands.md": render_commands, "device-settings.md": render_settings}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    is_check = parser.parse_args().check
    for name, render_page in _RENDERERS.items():
        path, text = _DIRECTORY / name, _HEADER + render_page()
        if not is_check:
            path.write_text(text, "utf-8", newline="\n")
        elif path.read_text("utf-8") != text:
            sys.exit(f"{path} is out of date; run python docs/tools/write_references.py.")
