"""What every result that yields a twin has in common: its provenance, and saving it."""

import json
from abc import abstractmethod
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from hwnoise.core.settings import Settings
from hwnoise.core.types import Array
from hwnoise.device.twin import Twin
from hwnoise.runfile.record import Input
from hwnoise.runfile.result import Result
from hwnoise.runfile.storage import create_file_atomically


class TwinResult(Result):
    """A result from which a twin can be saved."""

    @property
    @abstractmethod
    def verdict(self) -> str | None:
        """Whether the model describes the readings: "fits", "no-fit", or None if nothing was fitted."""

    @abstractmethod
    def build_twin(self) -> Twin:
        """Return the content of the twin file."""

    def describe_provenance(self) -> dict[str, Any]:
        """Return the twin's `source` table.

        :meta private:
        """
        record = self.record
        source = {
            "origin": self.origin,
            "device": record.device["name"],
            "instruments": record.device.get("instruments"),
            "run": f"{record.key:016x}",
            "run_file": self.path.name if self.path else None,
            "created": record.created,
            "hwnoise": record.versions["hwnoise"],
            "verdict": self.verdict,
            "notes": self.caveats,
        }
        return {name: value for name, value in source.items() if value}

    def save(self, path: str | PathLike[str]) -> Path:
        """Write the twin to a TOML file, which `open_device` opens.

        Parameters
        ----------
        path : str or path-like
            The new file. An existing file is never replaced.

        Returns
        -------
        pathlib.Path
            The path of the twin.

        Raises
        ------
        InputError
            If the readings do not support a twin.
        RunFileError
            If the file exists or cannot be written.
        """
        text, target = self.build_twin().to_toml(), Path(path).expanduser()
        with create_file_atomically(target) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
        return target


def encode_model(model: Settings) -> Input:
    """Return `model` as a run file's array of JSON bytes."""
    return Input(np.frombuffer(json.dumps(model.to_dict()).encode(), np.uint8), ("byte",))


def decode_model[Model: Settings](model_type: type[Model], content: Array) -> Model:
    """Parse an array that `encode_model` produced."""
    return model_type.parse(json.loads(content.tobytes()))
