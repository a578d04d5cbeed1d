"""A trained captioner with all that it needs: its vocabulary, encoder settings and decoding."""

import dataclasses
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

from wsuic_tf.core.captioners.architectures import ARCHITECTURES
from wsuic_tf.core.captioners.base import Captioner, Features
from wsuic_tf.core.captioners.decoding import (
    UNFINISHED_PENALTY,
    Decoder,
    Hypotheses,
    beam_search,
    count_tokens,
    reorder_hypotheses,
)
from wsuic_tf.core.captioners.token_selection import MASKED_LOGIT
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.encoders.checkpoint import copy_local_checkpoint
from wsuic_tf.core.encoders.conversion.siglip import load_tokenizer
from wsuic_tf.core.encoders.loading import EncoderSource, find_matching_revision
from wsuic_tf.core.io.errors import CorruptFileError, UserError
from wsuic_tf.core.io.files import compute_fingerprint, write_atomically
from wsuic_tf.core.io.table_files import TEXT_STYLE_FILE
from wsuic_tf.core.io.versions import read_versioned_json, write_versioned_json
from wsuic_tf.core.io.weights import get_named_weights, load_weights, save_weights
from wsuic_tf.core.jobs.caption_options import NO_OPTIONS, CaptionOptions
from wsuic_tf.core.jobs.job_files import MODEL_FILE
from wsuic_tf.core.jobs.model_card import ENCODER_DIRECTORY
from wsuic_tf.core.layers.dense import Kernel, Kernels, prepare_decoding_kernels, use_kernels
from wsuic_tf.core.retrieval.confidence import CONFIDENCE_FILE, ConfidenceModel
from wsuic_tf.core.retrieval.memory import MEMORY_FILE, CorpusMemory
from wsuic_tf.core.settings import CaptionerConfig, DecodingConfig, EncoderConfig
from wsuic_tf.core.text.style import TextStyle
from wsuic_tf.core.text.vocabulary import END, Vocabulary

_VOCABULARY_FILE, _WEIGHTS_FILE = "vocabulary.txt", "captioner.safetensors"


@dataclasses.dataclass(frozen=True)
class CaptionModel:
    """`encoder` is None for a model that reads precomputed region features."""

    captioner: Captioner
    vocabulary: Vocabulary
    encoder: EncoderConfig | None
    encoder_identity: str | None
    decoding: DecodingConfig
    mode_collapse: bool = False
    """Whether training found that nearly every image gets the same caption."""
    repeatable_words: list[str] | None = None
    """The only words that a caption may hold twice; None permits all."""
    options: CaptionOptions = NO_OPTIONS
    """The defaults that `export --format=keras` stored. Training and `decode` ignore them."""
    memory: CorpusMemory | None = None
    """With it, the captioner reads `prepare_features`'s vector, and beams are reranked."""
    confidence: ConfidenceModel | None = None
    """None where training had too few images to calibrate one."""

    @classmethod
    def create(
        cls,
        captioner: CaptionerConfig,
        vocabulary: Vocabulary,
        feature_dim: int,
        encoder: EncoderConfig | None,
        encoder_identity: str | None,
        decoding: DecodingConfig,
        precision: str,
    ) -> CaptionModel:
        """An untrained model."""
        architecture = ARCHITECTURES[captioner.architecture]
        network = architecture(captioner, len(vocabulary), feature_dim, precision, name="captioner")
        return cls(network, vocabulary, encoder, encoder_identity, decoding)

    @property
    def feature_dim(self) -> int:
        return self.captioner.feature_dim

    def wrap_vectors(self, vectors: tf.Tensor) -> Features:
        """`vectors` [B, F] as features; an attention captioner gets each as its only region."""
        grid = {"grid": vectors[:, None]} if self.captioner.uses_attention else {}
        return {"pooled": vectors} | grid

    def prepare_features(self, features: Features) -> Features:
        """The encoder's features as the captioner's inputs."""
        if self.memory is None:
            return features
        return self.wrap_vectors(self.memory.project_images(features["pooled"]))

    def create_decoder(self, features: Features) -> Decoder:
        encoded = self.captioner.encode(self.prepare_features(features), StatelessRng())
        return Decoder.create(self.captioner, encoded)

    def _score_captions(self, features: Features, captions: Hypotheses) -> list[tf.Tensor]:
        """Each [B, S]: the mean log-probability of a token, the consensus and the agreement."""
        likelihood = captions.scores / tf.maximum(count_tokens(captions.tokens), 1.0)
        if self.memory is None:
            return [likelihood, tf.zeros_like(likelihood), tf.zeros_like(likelihood)]
        return [likelihood, *self.memory.score_captions(features["pooled"], captions.tokens)]

    def rank_beams(self, features: Features, beams: Hypotheses) -> Hypotheses:
        """`search_beams`'s result, reordered by the memory. Unfinished beams stay last."""
        if self.memory is None:
            return beams
        config, (tokens, scores) = self.memory.config, beams
        likelihood, consensus, agreement = self._score_captions(features, beams)
        evidence = config.consensus_weight * consensus + config.agreement_weight * agreement
        bonus = config.length_bonus if len(self.memory) else config.length_bonus_without_sentences
        evidence += bonus * count_tokens(tokens)
        ranks = likelihood + evidence * self.memory.compute_reliability(features["pooled"])[:, None]
        is_finished = tf.reduce_any(tokens == END, -1) & (scores > MASKED_LOGIT / 2)
        ranks -= tf.where(is_finished, 0.0, UNFINISHED_PENALTY)
        return reorder_hypotheses(beams, ranks)

    def compute_signals(self, features: Features, captions: Hypotheses) -> tf.Tensor:
        """[B, 3]: the inputs of `ConfidenceModel`, for the first of each image's `captions`."""
        best = Hypotheses(captions.tokens[:, :1], captions.scores[:, :1])
        return tf.concat(self._score_captions(features, best), 1)

    def compute_confidence(self, signals: tf.Tensor, pooled: tf.Tensor) -> tf.Tensor:
        """[B], from 0 to 1."""
        memory = self.memory
        default = ConfidenceModel.create_default(bool(memory and len(memory)), memory is not None)
        return (self.confidence or default).compute_confidence(signals, pooled)

    def decode(
        self, features: Features, beam_size: int | tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each image's best caption: tokens [B, T] and log-probabilities [B]."""
        beams = self.search_beams(self.create_decoder(features), beam_size)
        tokens, scores = self.rank_beams(features, beams)
        return tokens[:, 0], scores[:, 0]

    def search_beams(
        self,
        decoder: Decoder,
        beam_size: int | tf.Tensor | None = None,
        max_length: int | tf.Tensor | None = None,
    ) -> Hypotheses:
        """`beam_search` with this model's settings, for validation, captioning and exports."""
        words = self.repeatable_words
        return beam_search(
            decoder,
            self.decoding.beam_size if beam_size is None else beam_size,
            self.decoding.max_caption_length if max_length is None else max_length,
            self.decoding.length_normalization_factor,
            None if words is None else np.isin(self.vocabulary.words, words),
        )

    def freeze_kernels(self) -> Kernels:
        """Copies of the kernels for `use_kernels`, cast and transposed once for all calls.

        The result is valid until the captioner's weights change.
        """
        return {
            layer: Kernel(tf.Variable(kernel.values, trainable=False), kernel.transposed)
            for layer, kernel in prepare_decoding_kernels(self.captioner).items()
        }

    def freeze_decoder(self) -> Callable[..., tuple[tf.Tensor, tf.Tensor]]:
        """`decode` with frozen kernels."""
        return use_kernels(self.freeze_kernels())(self.decode)

    def compute_fingerprint(self) -> str:
        """Identifies all that determines the captions, except `options` and the precision.

        Results files store it, so a setting at its default value must not change it.
        """
        weights = get_named_weights(self.captioner)
        return compute_fingerprint(
            [
                {name: zlib.crc32(weight.numpy().tobytes()) for name, weight in weights.items()},
                self.vocabulary.words,
                self.vocabulary.style.model_dump(exclude_defaults=True),
                self.repeatable_words,
                self.encoder_identity,
                self.decoding.model_dump(exclude_defaults=True),
                *(
                    [self.memory.config.model_dump(exclude={"embedded_sentences"})]
                    if self.memory
                    else []
                ),
                *(
                    {name: zlib.crc32(array.tobytes()) for name, array in part.get_arrays().items()}
                    for part in self._get_parts().values()
                ),
            ]
        )

    def _get_parts(self) -> dict[str, CorpusMemory | ConfidenceModel]:
        """The optional parts that this model has, by file name."""
        parts = {MEMORY_FILE: self.memory, CONFIDENCE_FILE: self.confidence}
        return {name: part for name, part in parts.items() if part}

    def copy_weights_from(self, source: CaptionModel) -> None:
        """Starts from a model of the same shape. Words that it lacks keep their initial weights."""
        source_ids = source.vocabulary.ids
        own_rows = [index for index, w in enumerate(self.vocabulary.words) if w in source_ids]
        source_rows = [source_ids[self.vocabulary.words[index]] for index in own_rows]
        source_weights = get_named_weights(source.captioner)
        per_token = set(map(id, self.captioner.per_token_weights))
        for name, weight in get_named_weights(self.captioner).items():
            value = source_weights[name].numpy()
            if id(weight) in per_token:
                value, source_value = weight.numpy(), value
                value[own_rows] = source_value[source_rows]
            weight.assign(value)

    def save(self, directory: Path, includes_hub_encoder: bool = False) -> None:
        """An encoder that came from a directory is always copied in, so that the model can move."""
        with write_atomically(directory) as temporary:
            temporary.mkdir()
            encoder = self._save_encoder(temporary / ENCODER_DIRECTORY, includes_hub_encoder)
            self.vocabulary.style.save(temporary / TEXT_STYLE_FILE)
            self.vocabulary.save(temporary / _VOCABULARY_FILE)
            save_weights(self.captioner, temporary / _WEIGHTS_FILE)
            for name, part in self._get_parts().items():
                part.save_arrays(temporary / name)
            metadata = {
                "captioner": self.captioner.config.model_dump(),
                "feature_dim": self.feature_dim,
                "encoder": encoder and encoder.model_dump(),
                "encoder_identity": self.encoder_identity,
                "decoding": self.decoding.model_dump(),
                "mode_collapse": self.mode_collapse,
                "repeatable_words": self.repeatable_words,
                "vocabulary_checksum": compute_fingerprint(self.vocabulary.words),
                "text_style_checksum": compute_fingerprint(self.vocabulary.style.model_dump()),
                "options": self.options.get_changes(),
                "parts": list(self._get_parts()),
                "corpus_sentences": len(self.memory) if self.memory else 0,
            }
            checksum = {"checksum": compute_fingerprint(metadata)}
            write_versioned_json(temporary / MODEL_FILE, metadata | checksum)

    def _save_encoder(self, directory: Path, includes_hub_encoder: bool) -> EncoderConfig | None:
        """Returns the config to store, which names no local path."""
        if self.encoder is None:
            return None
        copy_local_checkpoint(self.encoder.name, directory)
        if includes_hub_encoder and not directory.exists():
            source = EncoderSource(self.encoder)
            self.verify_encoder(source.identity)
            if source.family == "siglip":  # Downloads the file, which only training reads.
                load_tokenizer(source.checkpoint)
            with source.checkpoint.verify_in_background():
                snapshot_directory = source.checkpoint.get_file("config.json").parent
                copy_local_checkpoint(str(snapshot_directory), directory)
        if directory.exists():
            return self.encoder.model_copy(update={"name": ENCODER_DIRECTORY})
        return self.encoder

    def verify_encoder(self, identity: str | None) -> None:
        if self.encoder and identity != self.encoder_identity:
            raise UserError(
                f"the encoder {self.encoder.name} differs from the one this model was trained "
                "with; restore its original files, or train again"
            )

    @classmethod
    def load(cls, directory: Path, precision: str) -> CaptionModel:
        if not (directory / MODEL_FILE).is_file():
            raise UserError(f"{directory.parent} holds no trained model; run `train` first")
        metadata = read_versioned_json(directory / MODEL_FILE, "model")
        del metadata["format_version"]
        if metadata.pop("checksum", "") not in (None, compute_fingerprint(metadata)):
            raise CorruptFileError(directory / MODEL_FILE, "checksum mismatch")
        vocabulary = Vocabulary.load(directory / _VOCABULARY_FILE)
        if metadata["vocabulary_checksum"] not in (None, compute_fingerprint(vocabulary.words)):
            raise CorruptFileError(directory / _VOCABULARY_FILE, "checksum mismatch")
        if style_checksum := metadata.get("text_style_checksum"):
            vocabulary.style = TextStyle.load(directory / TEXT_STYLE_FILE)
            if (
                compute_fingerprint(vocabulary.style.model_dump(exclude_unset=True))
                != style_checksum
            ):
                raise CorruptFileError(directory / TEXT_STYLE_FILE, "checksum mismatch")
        encoder, identity = metadata["encoder"], metadata["encoder_identity"]
        if encoder and (
            encoder["name"] == ENCODER_DIRECTORY or (directory / ENCODER_DIRECTORY).is_dir()
        ):
            encoder["name"] = str(directory / ENCODER_DIRECTORY)
        model = cls.create(
            CaptionerConfig(**metadata["captioner"]),
            vocabulary,
            metadata["feature_dim"],
            encoder and find_matching_revision(EncoderConfig(**encoder), identity),
            identity,
            DecodingConfig(**metadata["decoding"]),
            precision,
        )
        load_weights(model.captioner, directory / _WEIGHTS_FILE)
        parts = {name: directory / name for name in metadata.get("parts", [])}
        memory = CorpusMemory.load(parts[MEMORY_FILE]) if MEMORY_FILE in parts else None
        if memory and len(memory.word_vectors) != len(vocabulary):
            raise CorruptFileError(parts[MEMORY_FILE], "it belongs to another model")
        confidence_path = parts.get(CONFIDENCE_FILE)
        return dataclasses.replace(
            model,
            memory=memory,
            confidence=ConfidenceModel.load(confidence_path) if confidence_path else None,
            mode_collapse=metadata["mode_collapse"],
            repeatable_words=metadata.get("repeatable_words"),
            options=CaptionOptions(**metadata.get("options", {})),
        )
