import pytest

from slackwater.core.errors import RequestError
from slackwater.engine.inputs import ImageInput
from slackwater.workers.backends.native.image_files import ImageFiles, clean_folder

IMAGES = [ImageInput(b"first", (1, 2), False), ImageInput(b"second", (3, 4), True)]


def test_images_are_private_files_until_their_request_ends_or_the_next_worker_starts(tmp_path):
    folder = clean_folder(tmp_path, "cpu", 0)
    ended, killed = ImageFiles(folder, IMAGES), ImageFiles(folder, IMAGES)
    assert [(each.path.read_bytes(), *each[1:]) for each in ended.files] == IMAGES
    assert ended.files[0].path.parent.stat().st_mode & 0o077 == 0
    ended.close()
    clean_folder(tmp_path, "cpu", 1)
    assert not ended.files[0].path.exists() and killed.files[0].path.exists()
    clean_folder(tmp_path, "cpu", 0)
    assert not killed.files[0].path.exists()


def test_a_folder_that_cannot_be_written_is_named_as_the_cause(tmp_path):
    with pytest.raises(RequestError, match="cannot write an image"):
        ImageFiles(tmp_path / "missing" / "images", IMAGES)
