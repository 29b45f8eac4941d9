"""What a vision family provides. Workers use it to tokenize, so a family imports torch only inside `encoder`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image


class VisionModel(Protocol):
    decoder_prefix: str
    """What stands for `model.` in the names of the decoder's weights."""
    placeholder: str
    """What the chat template writes for an image."""
    tile_token_id: int
    """Each run of this token in a prompt is one tile, whose embeddings take its place."""

    def __init__(self, folder: Path) -> None: ...

    @staticmethod
    def decoder_config(raw: dict[str, Any]) -> dict[str, Any]:
        """The `config.json` that the decoder would have by itself."""

    def expansion(self, size: tuple[int, int], low_detail: bool) -> str:
        """The text that replaces the placeholder, for an image of this width and height."""

    def tiles(self, image: "Image", low_detail: bool) -> "list[NDArray[Any]]":
        """The pixels of each tile, in the order of the expansion."""

    def encoder(self, read_tensor: Callable[[str], Any]) -> Any:
        """A torch module from one tile's pixels to [tokens, hidden], with the weights that `read_tensor` gives."""
