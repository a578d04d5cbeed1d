"""Reading checkpoints: identity, hub revisions and invalid files."""

import hashlib
import json
import shutil

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants, errors

from tests import tiny_encoders
from tests.core.encoders.encoder_references import generate_pixels
from tests.core.encoders.helpers import assert_matches_reference, load_by_name
from wsuic_tf.core.encoders.checkpoint import copy_local_checkpoint
from wsuic_tf.core.encoders.conversion.siglip import load_tokenizer
from wsuic_tf.core.encoders.loading import (
    EncoderSource,
    find_matching_revision,
    load_resnet,
    load_text_checkpoint,
    pin_revision,
)
from wsuic_tf.core.io.errors import CorruptFileError, UserError
from wsuic_tf.core.settings import EncoderConfig

HUB_NAME, OLD_COMMIT, NEW_COMMIT = "example/tiny", "b" * 40, "a" * 40


@pytest.fixture
def resnet_copy(tiny_resnet, tmp_path):
    return shutil.copytree(tiny_resnet, tmp_path / "copy")


@pytest.fixture
def hub_cache(monkeypatch, tmp_path):
    """An empty hub cache. Every download fails, as it does offline."""

    def fail_download(*arguments, **options):
        raise errors.LocalEntryNotFoundError("no connection")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


def add_snapshot(hub_cache, source_directory, commit):
    """Stores a checkpoint as a download of `main` does."""
    repository = hub_cache / "models--example--tiny"
    snapshot = repository / "snapshots" / commit
    for directory in (snapshot, repository / "refs", repository / "blobs"):
        directory.mkdir(parents=True, exist_ok=True)
    (repository / "refs" / "main").write_text(commit)
    for path in source_directory.iterdir():
        blob = repository / "blobs" / hashlib.sha256(path.read_bytes()).hexdigest()
        (snapshot / path.name).symlink_to(shutil.copyfile(path, blob))
    return snapshot


def get_identity(name, **settings):
    return EncoderSource(EncoderConfig(name=str(name), **settings)).identity


def test_identity_covers_weights_and_preprocessing_but_not_path(tiny_resnet, resnet_copy, tmp_path):
    original = get_identity(tiny_resnet)
    assert get_identity(resnet_copy) == get_identity(resnet_copy, image_size=64) == original
    pretrained_cfg = {"input_size": [3, 64, 64], "mean": [0.5] * 3}
    (resnet_copy / "config.json").write_text(
        json.dumps({"architecture": "resnet10", "pretrained_cfg": pretrained_cfg})
    )
    others = {
        get_identity(resnet_copy),
        get_identity(tiny_resnet, image_size=96),
        get_identity(tiny_resnet, grid_size=1),
        get_identity(tiny_encoders.write_resnet(tmp_path / "other", seed=1)),
    }
    assert len(others - {original}) == 4


def test_sharded_bfloat16_checkpoint_loads(resnet_copy):
    weights = safetensors.numpy.load_file(resnet_copy / "model.safetensors")
    (resnet_copy / "model.safetensors").unlink()
    weight_map = {key: f"model-{index % 2}.safetensors" for index, key in enumerate(weights)}
    for shard_name in set(weight_map.values()):
        keys = [key for key in weights if weight_map[key] == shard_name]
        shard = {key: weights[key].astype(ml_dtypes.bfloat16) for key in keys}
        safetensors.numpy.save_file(shard, resnet_copy / shard_name)
    index = json.dumps({"weight_map": weight_map})
    (resnet_copy / "model.safetensors.index.json").write_text(index)
    outputs = load_by_name(resnet_copy, image_size=32)(generate_pixels(32, 32))
    assert_matches_reference(outputs["pooled"], "resnet pooled", 2e-2)


def test_pinned_encoder_loads_offline_after_main_moves(hub_cache, tiny_resnet, tmp_path):
    add_snapshot(hub_cache, tiny_resnet, OLD_COMMIT)
    unpinned, identity = EncoderConfig(name=HUB_NAME), get_identity(tiny_resnet)
    pinned = pin_revision(unpinned)
    assert pinned.revision == OLD_COMMIT
    assert pin_revision(EncoderConfig(name=HUB_NAME, revision="main")) == pinned

    add_snapshot(hub_cache, tiny_encoders.write_resnet(tmp_path / "new", seed=1), NEW_COMMIT)
    assert pin_revision(pinned) == pinned and pin_revision(unpinned).revision == NEW_COMMIT
    assert load_by_name(HUB_NAME, revision=OLD_COMMIT).identity == identity
    assert load_by_name(HUB_NAME).identity != identity
    backbone = load_resnet(HUB_NAME, "float32", revision=OLD_COMMIT)
    assert_matches_reference(backbone(generate_pixels(51, 67))[-1], "resnet odd grid")
    assert find_matching_revision(unpinned, identity) == pinned
    assert find_matching_revision(unpinned, "0" * 16) == unpinned


def test_every_download_requests_the_first_resolved_commit(
    hub_cache, checkpoints, monkeypatch, tmp_path
):
    remote = shutil.copytree(checkpoints["siglip"], tmp_path / "remote" / OLD_COMMIT)
    requests = []

    def download_file(name, file_name, revision):
        requests.append((file_name, revision))
        return str(remote / file_name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    load_tokenizer(load_text_checkpoint(HUB_NAME, "v1"))
    assert requests[0] == ("config.json", "v1")
    assert set(requests[1:]) == {(path.name, OLD_COMMIT) for path in remote.iterdir()}


def test_local_directory_is_copied_and_never_pinned(hub_cache, checkpoints, tmp_path):
    config = EncoderConfig(name=checkpoints["siglip"])
    assert pin_revision(config) == find_matching_revision(config, "0" * 16) == config
    copy_local_checkpoint(config.name, tmp_path / "local")
    assert get_identity(tmp_path / "local") == get_identity(config.name)
    assert (tmp_path / "local/spiece.model").is_file()
    copy_local_checkpoint(HUB_NAME, tmp_path / "from_hub")
    assert not (tmp_path / "from_hub").exists()


@pytest.mark.parametrize("offset", [3, 40, -100], ids=["header length", "header", "tensor"])
def test_flipped_byte_in_download_names_the_blob(hub_cache, tiny_resnet, offset):
    blob = (add_snapshot(hub_cache, tiny_resnet, OLD_COMMIT) / "model.safetensors").resolve()
    data = bytearray(blob.read_bytes())
    data[offset] ^= 1
    blob.write_bytes(data)
    for load_model in (load_by_name, load_resnet):
        with pytest.raises(CorruptFileError, match="SHA-256 mismatch") as raised:
            load_model(HUB_NAME, "float32")
        assert raised.value.path == blob


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("example/absent", "could not be downloaded"),
        ("resnet50", "neither a directory nor a hub name"),
        ("/no/such/directory", "neither a directory nor a hub name"),
        ("example/a..b", "nor a valid hub name"),
    ],
)
def test_unresolvable_name_raises_user_error(hub_cache, name, cause):
    with pytest.raises(UserError, match=cause):
        load_by_name(name)


@pytest.mark.parametrize(
    ("file_name", "content", "cause"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", r"config\.json is corrupt \(not valid JSON"),
        ("config.json", "[]", "does not hold a JSON object"),
        ("config.json", '{"architecture": "resnet50d"}', r"architecture \(resnet50d\)"),
        ("config.json", '{"model_type": "clip"}', r"unsupported architecture \(clip\)"),
        ("config.json", '{"architecture": "inception_v4"}', "tensor features.0.conv.weight"),
        ("config.json", '{"model_type": "dinov2", "hidden_act": "relu"}', "'relu' is unsupported"),
        (
            "config.json",
            '{"architecture": "resnet10", "pretrained_cfg": {"mean": "a"}}',
            "invalid preprocessing",
        ),
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", "version https://git-lfs", r"model\.safetensors is corrupt"),
    ],
)
def test_invalid_directory_raises_one_line_error(resnet_copy, file_name, content, cause):
    (resnet_copy / file_name).unlink()
    if content is not None:
        (resnet_copy / file_name).write_text(content)
    with pytest.raises(UserError, match=cause) as raised:
        load_by_name(resnet_copy)
    assert "\n" not in str(raised.value)


def test_weight_of_unexpected_shape_raises_user_error(resnet_copy):
    weights = safetensors.numpy.load_file(resnet_copy / "model.safetensors")
    weights["conv1.weight"] = np.zeros((8, 3, 3, 3), np.float32)
    safetensors.numpy.save_file(weights, resnet_copy / "model.safetensors")
    with pytest.raises(UserError, match=r"stem/kernel .*\(3, 3, 3, 8\); expected \(7, 7, 3, 8\)"):
        load_by_name(resnet_copy)


def test_unsupported_use_of_a_family_raises_user_error(checkpoints):
    with pytest.raises(UserError, match="not a ResNet"):
        load_resnet(checkpoints["dinov2"], "float32")
    with pytest.raises(UserError, match="cannot embed text"):
        load_text_checkpoint(checkpoints["dinov2"])
    with pytest.raises(UserError, match="use at least 8"):
        load_by_name(checkpoints["dinov2"], image_size=7)
