"""The one format-version check."""

import pytest

from wsuic_tf import UserError
from wsuic_tf.core.io.versions import FORMAT_VERSION, read_versioned_json, write_versioned_json


def test_document_round_trips_with_its_version(tmp_path):
    write_versioned_json(tmp_path / "job.json", {"stages": []})
    document = read_versioned_json(tmp_path / "job.json", "job")
    assert document == {"stages": [], "format_version": FORMAT_VERSION}


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"format_version": 99}', "newer release"), ("[]", "is corrupt"), ('{"a', "is corrupt")],
)
def test_unreadable_document_raises_user_error(tmp_path, content, message):
    (tmp_path / "job.json").write_text(content)
    with pytest.raises(UserError, match=f"job.json .*{message}"):
        read_versioned_json(tmp_path / "job.json", "job")
