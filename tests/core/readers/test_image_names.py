"""Matching of image keys that depends on the files on disk, or on repeated names."""

from unittest import mock

import pytest

from tests.core.readers.samples import write_file
from wsuic_tf.core.readers.image_names import ImageKey, ImageMatcher


@pytest.mark.parametrize("name", ["val/1.jpg", "val/1", "{root}/val/1.jpg"])
def test_name_of_another_existing_file_does_not_match(tmp_path, name):
    matcher = ImageMatcher([ImageKey("1.jpg")], [write_file(tmp_path, "train/1.jpg", "a dog")])
    key, source = ImageKey.from_references(name.format(root=tmp_path)), tmp_path / "captions.csv"
    assert matcher.match_keys([key], source) == {key: 0}  # The directory was renamed.
    write_file(tmp_path, "val/1.jpg", "a dog")
    assert matcher.match_keys([key], source) == {key: 0}  # The directory was copied.
    write_file(tmp_path, "val/1.jpg", "a giraffe")
    assert matcher.match_keys([key], source) == {}


@pytest.mark.parametrize("template", ["image.jpg", "{index}/image.jpg"])
def test_shared_file_name_is_resolved_by_id_with_linear_work(template):
    known = [ImageKey("image.jpg", index) for index in range(3000)]
    keys = [ImageKey(template.format(index=index), index) for index in range(3000)]
    score_name = mock.create_autospec(
        ImageMatcher._score_name, side_effect=ImageMatcher._score_name
    )
    with mock.patch.object(ImageMatcher, "_score_name", score_name):
        assert list(ImageMatcher(known).match_keys(keys, "results.json").values()) == list(
            range(3000)
        )
    assert score_name.call_count <= len(keys)
