"""Vision models: transformers' encoder in front of our decoder.

A family is one module here, named after its `model_type`, with a class `Family`. Workers import it too, so it loads
torch only inside `encoder`.
"""

import importlib
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

    from slackwater.engine.models.loader import WeightLoader


class Family(Protocol):
    decoder_prefix: str
    """What stands for `model.` in the names of the decoder's weights."""
    placeholder: str
    """What the chat template writes for an image."""
    tile_token_id: int
    """Each run of it in a prompt is one tile, whose embeddings take its place."""

    def __init__(self, folder: Path) -> None: ...

    @staticmethod
    def decoder_config(raw: dict[str, Any]) -> dict[str, Any]: ...

    def expansion(self, size: tuple[int, int], low_detail: bool) -> str:
        """The text that replaces the placeholder, for an image of this width and height."""

    def tiles(self, image: "Image", low_detail: bool) -> "list[NDArray[Any]]":
        """The pixels of each run in the expansion."""

    def encoder(self, weights: "WeightLoader") -> Any:
        """A torch module from one tile's pixels to [tokens, hidden]."""


def family_of(model_type: object) -> type[Family] | None:
    if model_type not in [module.name for module in pkgutil.iter_modules(__path__)]:
        return None
    found: type[Family] = importlib.import_module(f"{__name__}.{model_type}").Family
    return found
