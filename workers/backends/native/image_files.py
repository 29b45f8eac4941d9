"""Hands images to the engine as files, so that their bytes hold up neither the worker's loop nor its socket."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from slackwater.core.errors import Kind, RequestError
from slackwater.engine.inputs import ImageFile, ImageInput


class ImageFiles:
    """One request's images, in a folder that is removed by `close`, or else when this object is collected."""

    def __init__(self, parent: Path, images: Sequence[ImageInput]) -> None:
        """It blocks the thread while it writes."""
        try:
            parent.mkdir(exist_ok=True)
            self._folder = tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True)
            paths = [Path(self._folder.name, str(index)) for index in range(len(images))]
            for path, image in zip(paths, images, strict=True):
                path.write_bytes(image.data)
        except OSError as error:
            raise RequestError(Kind.UNAVAILABLE, f"The worker cannot write an image: {error.strerror}.") from None
        self.files = tuple(
            ImageFile(path, each.size, each.low_detail) for path, each in zip(paths, images, strict=True)
        )

    def close(self) -> None:
        self._folder.cleanup()


def clean_folder(devices_dir: Path, device_name: str, engine_index: int) -> Path:
    """The folder for one engine's images, without what a worker that was killed left there."""
    shutil.rmtree(folder := devices_dir / f"{device_name}-{engine_index}-images", ignore_errors=True)
    return folder
