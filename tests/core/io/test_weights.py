"""Weight files: names, mismatches and corruption."""

import numpy as np
import pytest

from wsuic_tf import UserError
from wsuic_tf.core.io.errors import CorruptFileError
from wsuic_tf.core.io.weights import get_named_weights, load_weights, read_arrays, save_weights
from wsuic_tf.core.layers.dense import MixedDense


@pytest.fixture
def path(tmp_path):
    save_weights(MixedDense(2, 3, "float32", "dense"), tmp_path / "dense.safetensors")
    return tmp_path / "dense.safetensors"


def test_weights_load_by_name(path):
    layer = MixedDense(2, 3, "float32", "another_name")
    load_weights(layer, path)
    assert list(get_named_weights(layer)) == ["kernel", "bias"]
    np.testing.assert_array_equal(layer.kernel.numpy(), read_arrays(path)[0]["kernel"])


def test_mismatch_names_the_weight(path):
    with pytest.raises(UserError, match=r"weight kernel has shape \(2, 3\); expected \(4, 3\)"):
        load_weights(MixedDense(4, 3, "float32", "dense"), path)
    with pytest.raises(UserError, match="weight bias is unexpected"):
        load_weights(MixedDense(2, 3, "float32", "dense", use_bias=False), path)


def test_every_flipped_byte_is_detected(path):
    original = path.read_bytes()
    for offset, byte in enumerate(original):
        path.write_bytes(original[:offset] + bytes([byte ^ 1]) + original[offset + 1 :])
        with pytest.raises(CorruptFileError, match=path.name):
            read_arrays(path)
