"""From a hub name or a directory to a Keras model with pretrained weights."""

import contextlib
import functools
import re
from collections.abc import Callable

import numpy as np
import pydantic

from wsuic_tf.core.encoders.checkpoint import REMEDY, Checkpoint
from wsuic_tf.core.encoders.conversion import convnets, dinov2, siglip
from wsuic_tf.core.encoders.encoder import Encoder, ImageNetwork
from wsuic_tf.core.encoders.preprocessing import IMAGENET, INCEPTION, SYMMETRIC, Preprocessing
from wsuic_tf.core.encoders.resnet import ResNet
from wsuic_tf.core.encoders.text import TextEncoder
from wsuic_tf.core.io.errors import CorruptFileError, UserError
from wsuic_tf.core.io.files import compute_fingerprint
from wsuic_tf.core.settings import EncoderConfig

# Suffixes (resnet50d, resnet50_gn) mark other architectures, some with identical tensor names.
_PLAIN_RESNET = re.compile(r"resnet\d+|wide_resnet\d+_2")
_CONVERTERS: dict[str, Callable[..., ImageNetwork]] = {
    "inception": convnets.convert_inception,
    "resnet": convnets.convert_resnet,
    "dinov2": dinov2.convert_dinov2,
    "siglip": siglip.convert_image_tower,
}


class EncoderSource:
    """An encoder's checkpoint and preprocessing, available before its weights are loaded."""

    def __init__(self, config: EncoderConfig) -> None:
        self.checkpoint = Checkpoint(config.name, config.revision)
        self.family = _detect_family(self.checkpoint)
        self.preprocessing = _read_preprocessing(self.family, self.checkpoint)
        self.image_size = config.image_size or self.preprocessing.image_size
        self.grid_size = config.grid_size
        if config.merge_tokens and self.family != "siglip":
            raise UserError(
                f"merge_tokens=true needs a SigLIP encoder, and {config.name} is not one; "
                "set merge_tokens=false"
            )
        self._options = {"merge_tokens": True} if config.merge_tokens else {}

    @functools.cached_property
    def identity(self) -> str:
        """A digest of the weights and the preprocessing, independent of the files' location."""
        statistics = [list(self.preprocessing.mean), list(self.preprocessing.std)]
        return compute_fingerprint(
            [self.checkpoint.digests, statistics, self.image_size, self.grid_size, *self._options]
        )

    def load_encoder(self, precision: str) -> Encoder:
        with self.checkpoint.verify_in_background():
            convert = _CONVERTERS[self.family]
            network = convert(self.checkpoint, self.preprocessing, precision, **self._options)
        if self.image_size < network.min_image_size:
            raise UserError(
                f"image_size={self.image_size} is too small for {self.checkpoint.name}; "
                f"use at least {network.min_image_size}"
            )
        return Encoder(network, self.image_size, self.grid_size, self.identity)


def pin_revision(config: EncoderConfig) -> EncoderConfig:
    """`config` with the commit that its revision resolves to; unchanged for a local directory."""
    commit = Checkpoint(config.name, config.revision).commit
    return config.model_copy(update={"revision": commit}) if commit else config


def find_matching_revision(config: EncoderConfig, identity: str) -> EncoderConfig:
    """Pins an unpinned `config` to the locally cached snapshot that has this `identity`.

    Returns `config` unchanged if it is pinned or local, or if no snapshot matches.
    """
    for commit in [] if config.revision else Checkpoint(config.name).list_cached_commits():
        candidate = config.model_copy(update={"revision": commit})
        with contextlib.suppress(UserError):  # An unusable snapshot is no match.
            if EncoderSource(candidate).identity == identity:
                return candidate
    return config


def load_encoder(config: EncoderConfig, precision: str) -> Encoder:
    """A frozen encoder. `precision` is a dtype or the name of a Keras dtype policy."""
    return EncoderSource(config).load_encoder(precision)


def load_resnet(
    name: str,
    precision: str,
    last_stride: int = 1,
    trainable_stages: int = 0,
    revision: str | None = None,
) -> ResNet:
    """A ResNet as a backbone for dense prediction, or to fine-tune."""
    source = EncoderSource(EncoderConfig(name=name, revision=revision))
    if source.family != "resnet":
        raise UserError(f"{name} is not a ResNet; use one such as timm/resnet50.tv_in1k")
    with source.checkpoint.verify_in_background():
        return convnets.convert_resnet(
            source.checkpoint, source.preprocessing, precision, last_stride, trainable_stages
        )


def load_text_checkpoint(name: str, revision: str | None = None) -> Checkpoint:
    """The checkpoint of that name, which must have a text tower."""
    checkpoint = Checkpoint(name, revision)
    if _detect_family(checkpoint) != "siglip":
        raise UserError(
            f"{name} cannot embed text; use a SigLIP model such as google/siglip-base-patch16-224"
        )
    return checkpoint


def load_text_encoder(
    checkpoint: Checkpoint, precision: str, token_ids: np.ndarray | None = None
) -> TextEncoder:
    """The frozen text tower of a checkpoint from `load_text_checkpoint`.

    With `token_ids` [V], sorted and distinct, only those rows of the embedding table are loaded,
    and the tower's inputs are indices into `token_ids`.
    """
    with checkpoint.verify_in_background():
        return siglip.convert_text_tower(checkpoint, precision, token_ids)


def _detect_family(checkpoint: Checkpoint) -> str:
    """timm names the family in `architecture`, transformers in `model_type`."""
    architecture, model_type = map(checkpoint.config.get, ("architecture", "model_type"))
    if architecture == "inception_v4":
        return "inception"
    if _PLAIN_RESNET.fullmatch(str(architecture)):
        return "resnet"
    if model_type in ("dinov2", "siglip"):
        return model_type
    raise UserError(
        f"the encoder {checkpoint.name} has an unsupported architecture "
        f"({architecture or model_type}); use timm's Inception-v4 or plain ResNets, or "
        "transformers' DINOv2, SigLIP or fixed-resolution SigLIP 2"
    )


def _read_preprocessing(family: str, checkpoint: Checkpoint) -> Preprocessing:
    if family == "dinov2":  # Its own 518 pixels cost seven times as much as 224.
        return IMAGENET
    if family == "siglip":
        image_size = checkpoint.config.get("vision_config", {}).get("image_size", 224)
        values = dict(SYMMETRIC) | {"image_size": image_size}
    else:
        default = INCEPTION if family == "inception" else IMAGENET
        stated = checkpoint.config.get("pretrained_cfg", {})
        values = {
            "image_size": stated.get("input_size", [default.image_size])[-1],
            "mean": stated.get("mean", default.mean),
            "std": stated.get("std", default.std),
        }
    try:
        return Preprocessing(**values)
    except pydantic.ValidationError as error:
        path = checkpoint.get_file("config.json")
        raise CorruptFileError(path, f"invalid preprocessing {values}", REMEDY) from error
