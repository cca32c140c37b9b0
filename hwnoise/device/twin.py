"""The twin file: the models that calibration writes and the emulator loads."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import model_validator

from hwnoise.core.errors import InputError
from hwnoise.core.settings import Settings
from hwnoise.device.array_model import ArrayModel
from hwnoise.device.channel_model import ChannelModel
from hwnoise.device.loop_model import LoopModel
from hwnoise.device.multiplier_model import MultiplierModel
from hwnoise.device.neuron_model import NeuronModel
from hwnoise.device.neurons import Scale
from hwnoise.device.recording_model import RecordingModel
from hwnoise.device.synapse_model import SynapseModel

FORMAT: Literal["hwnoise-twin"] = "hwnoise-twin"
FORMAT_VERSION = 2


class Twin(Settings):
    """`docs/reference/twin-files.md` describes the file."""

    format: Literal["hwnoise-twin"]
    version: int
    source: dict[str, Any] = {}  # noqa: RUF012
    """The provenance of the calibration. The emulator does not read it."""
    drive_scale: Scale = Scale()
    response_scale: Scale = Scale()
    level_scale: Scale = Scale()
    """The map from a synapse cell's level in [0, 1] to physical units, if the calibration file has one."""
    neurons: NeuronModel | None = None
    channels: ChannelModel | None = None
    """If set, `neurons` is the mean of these parallel channels."""
    loop: LoopModel | None = None
    """If set, `neurons` is the nonlinear element of this delay loop."""
    synapses: SynapseModel | None = None
    recording: RecordingModel | None = None
    """The dynamics and noise of a recorded reservoir."""
    multiplier: MultiplierModel | None = None
    """The errors of a recorded matrix product."""
    array: ArrayModel | None = None
    """The errors of a calibrated array, and the characteristics of its cells."""

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        # A later format's new settings would otherwise be reported as misspellings.
        version = values.get("version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"This twin has format version {version}, and this hwnoise reads up to {FORMAT_VERSION}; "
                "upgrade hwnoise."
            )
        return super().parse(values)

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.version < 1:
            raise ValueError(f"version must be at least 1, not {self.version}")
        parts = [self.neurons or self.synapses, self.recording, self.multiplier, self.array]
        if sum(part is not None for part in parts) != 1:
            raise ValueError(
                "A twin needs a [neurons] or a [synapses] table, or else one [recording] or [multiplier] "
                "or [array]"
            )
        if self.channels is not None and (self.neurons is None or self.loop is not None):
            raise ValueError("A [channels] table needs a [neurons] table, and no [loop] table")
        if self.loop is not None and self.neurons is None:
            raise ValueError("A [loop] table needs a [neurons] table")
        return self

    def to_toml(self) -> str:
        import tomli_w

        content = self.to_dict()
        if self.neurons is not None:
            # Users search for and edit these terms, so they are written even when they are zero.
            law = self.neurons.model_dump(mode="json", include={"transfer", "d_a", "d_s", "d_m"})
            content["neurons"] = law | content["neurons"]
        if self.loop is not None:
            content["loop"] = self.loop.model_dump(mode="json", exclude_none=True)
        content["source"] = content.pop("source", {})
        return tomli_w.dumps(content)
