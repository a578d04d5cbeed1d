"""Typed records in Python and in the graph, and their checksums."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as array_strategies

from wsuic_tf.core.io import examples
from wsuic_tf.core.io.arrays import stack_padded
from wsuic_tf.core.io.errors import CorruptFileError
from wsuic_tf.core.io.example_parsing import parse_examples
from wsuic_tf.core.io.records import RecordTable, write_table

DTYPES = st.sampled_from(["float32", "float16", "int32", "int64", "uint8", "bool"])


@st.composite
def draw_arrays(draw):
    """A few arrays of one dtype and rank."""
    rank = draw(st.integers(0, 3))
    shapes = array_strategies.array_shapes(min_dims=rank, max_dims=rank, min_side=0, max_side=3)
    return draw(st.lists(array_strategies.arrays(draw(DTYPES), shapes), min_size=1, max_size=4))


@settings(max_examples=80, deadline=None, derandomize=True)
@given(draw_arrays())
@example([np.ones((1, 3), np.float16), np.full((2, 2), -0.5, np.float16)])
def test_arrays_round_trip_in_python_and_in_the_graph(arrays):
    with tempfile.TemporaryDirectory() as directory:
        table = write_table(Path(directory, "table"), ({"x": array} for array in arrays), 3)
        for row, array in zip(table, arrays, strict=True):
            np.testing.assert_array_equal(row["x"], array, strict=True)
        (records,) = tf.data.TFRecordDataset(list(table.shard_sizes)).batch(len(arrays))
        parsed = parse_examples(records, table.schema)["x"].numpy()
    np.testing.assert_array_equal(parsed, stack_padded(arrays), strict=True)


def test_shard_is_byte_identical_to_tensorflow_output(tmp_path, monkeypatch):
    row = {"text": "狗", "id": -7, "empty": [], "image": b"\xff", "ids": np.zeros((0, 0), np.int32)}
    rows = [row | {"x": np.full(size, 0.1, np.float32)} for size in (0, 300)]
    (path,) = write_table(tmp_path / "table", rows).shard_sizes
    monkeypatch.setattr(examples, "Example", tf.train.Example)
    with tf.io.TFRecordWriter(str(tmp_path / "expected")) as writer:
        for row in rows:
            writer.write(examples.serialize_row(row))
    assert Path(path).read_bytes() == (tmp_path / "expected").read_bytes()


def test_text_bytes_and_integers_round_trip(tmp_path):
    rows = [
        {"image_id": 7, "captions": ["狗", ""], "image": b"\xff\x00"},
        {"image_id": "7", "captions": [], "image": b""},
    ]
    assert list(write_table(tmp_path / "table", rows)) == rows


@pytest.mark.parametrize("name", ["00000.tfrecord", "00000.index.json"])
def test_every_flipped_byte_is_detected(tmp_path, name):
    rows = [{"text": "a dog"}, {"text": "a cat"}]
    write_table(tmp_path / "table", rows)
    path = tmp_path / "table" / name
    original = path.read_bytes()
    for offset, byte in enumerate(original):
        path.write_bytes(original[:offset] + bytes([byte ^ 1]) + original[offset + 1 :])
        with pytest.raises(CorruptFileError, match=name):
            list(RecordTable.open(path.parent))


def test_truncated_shard_fails_verification(tmp_path):
    table = write_table(tmp_path / "table", [{"text": "a dog"}])
    table.verify_checksums()
    (path,) = map(Path, table.shard_sizes)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(CorruptFileError, match="checksum mismatch"):
        table.verify_checksums()
