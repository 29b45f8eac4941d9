"""What a vision family provides. Workers use it to tokenize, so a family imports torch only inside `encoder`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image


class VisionModel(Protocol):
    decoder_prefix: str
    """The part of the names of the decoder's weights that they would not have in a text model."""
    placeholder: str
    """What the chat template writes for an image."""
    tile_token_id: int
    """Each run of this token in a prompt is one tile, whose embeddings take its place."""
    largest_tile: tuple[int, int]
    """A height and a width. No tile has more pixels."""

    def __init__(self, folder: Path) -> None: ...

    @staticmethod
    def decoder_config(raw: dict[str, Any]) -> dict[str, Any]:
        """The `config.json` that the decoder would have by itself."""

    @staticmethod
    def encoder_parameters(name: str, raw: dict[str, Any]) -> int:
        """In the encoder's matrices. Raises `StartupError` for an option that the family cannot run."""

    def expansion(self, size: tuple[int, int], low_detail: bool) -> str:
        """The text that replaces the placeholder, for an image of this width and height."""

    def tiles(self, image: "Image", size: tuple[int, int], low_detail: bool) -> "list[NDArray[Any]]":
        """The pixels of each tile, in the order of the expansion for `size`. A large `image` has been halved."""

    def calls_per_layer(self, pixels: "NDArray[Any]") -> int:
        """How many times the encoder calls each of its linear layers for this tile."""

    def encoder(self, read_tensor: Callable[[str], Any]) -> Any:
        """A torch module from one tile's pixels to [tokens, hidden], with the weights that `read_tensor` gives."""
