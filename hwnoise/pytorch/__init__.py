"""Analog layers and training for PyTorch modules. No other package imports torch."""

from typing import Any

import lazy_loader

from hwnoise.pytorch.requirement import require_torch

# The public names are listed in __init__.pyi. They are lazy, so that run files load without PyTorch.
_import_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name in __all__:
        require_torch()
    return _import_attribute(name)
