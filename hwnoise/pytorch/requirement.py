"""The error for a missing PyTorch."""

import importlib

from hwnoise.core.errors import HwnoiseError


class MissingTorchError(HwnoiseError, ImportError):
    """PyTorch is not installed."""


def require_torch() -> None:
    """Import PyTorch, or raise a `MissingTorchError` that names the extra to install."""
    try:
        importlib.import_module("torch")
    except ImportError as error:
        if error.name not in ("torch", None):
            raise
        raise MissingTorchError("hwnoise.pytorch needs PyTorch; run pip install torch.") from None
