"""The `imagenet_concepts` stage: the words in the names of the encoders' own ImageNet classes.

They need neither labels nor pairs, and name the scenes and things that the labels lack.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import special

from wsuic_tf.core.encoders.checkpoint import Checkpoint
from wsuic_tf.core.io.arrays import batch_indices, split_batch
from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.io.files import write_json
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.settings import EncoderConfig
from wsuic_tf.core.text.concepts import Concepts
from wsuic_tf.core.text.english import FUNCTION_WORDS
from wsuic_tf.core.text.inflections import get_singular
from wsuic_tf.core.text.tokenizer import tokenize
from wsuic_tf.core.text.vocabulary import Vocabulary
from wsuic_tf.unpaired_captioning.settings import ImagenetConfig

IMAGENET_STAGE = "imagenet_concepts"
_CLASS_COUNT = 1000
_RECOGNITION_THRESHOLD = 0.3


def read_class_names(source: str) -> list[str]:
    """Each class's comma-separated names, from the config.json of a transformers model."""
    names = Checkpoint(source).config.get("id2label", {})
    if not all(str(index) in names for index in range(_CLASS_COUNT)):
        raise UserError(f"class_names={source} does not name {_CLASS_COUNT} classes in id2label")
    return [names[str(index)] for index in range(_CLASS_COUNT)]


def find_head_key(encoder: EncoderConfig) -> str | None:
    """The prefix of the tensors of the encoder's ImageNet head; None if it has none."""
    checkpoint = Checkpoint(encoder.name, encoder.revision)
    for key in ("last_linear", "fc"):
        if f"{key}.bias" in checkpoint and checkpoint.get_shape(f"{key}.bias") == [_CLASS_COUNT]:
            return key
    return None


def find_imagenet_encoders(
    config: ImagenetConfig, candidates: Sequence[EncoderConfig | None]
) -> list[EncoderConfig]:
    """The distinct encoders with an ImageNet head, among `candidates` and `config.name`."""
    extra = EncoderConfig(name=config.name) if config.name else None
    by_name: dict[str, EncoderConfig] = {}
    for encoder in filter(None, [*candidates, extra]):
        by_name.setdefault(encoder.name, encoder)
    encoders = list(filter(find_head_key, by_name.values()))
    if encoders:
        read_class_names(config.class_names)  # Fails before any training.
    else:
        log.info("%s: skipped, since no encoder has an ImageNet head", IMAGENET_STAGE)
    return encoders


def build_word_concepts(
    class_names: Sequence[str], vocabulary: Vocabulary
) -> tuple[Concepts, np.ndarray]:
    """The names' content words that are in `vocabulary`, and each class's, [classes, words]."""
    known_words = set(map(get_singular, vocabulary.words)) - FUNCTION_WORDS
    classes_by_word: dict[str, list[int]] = defaultdict(list)
    for index, names in enumerate(class_names):
        for word in map(get_singular, tokenize(names, "words")):
            if word.isalpha() and word in known_words:
                classes_by_word[word].append(index)
    membership = np.zeros((len(class_names), len(classes_by_word)), np.float32)
    for column, rows in enumerate(classes_by_word.values()):
        membership[rows, column] = 1
    concepts = Concepts.from_names(list(classes_by_word), vocabulary, use_builtin_lists=False)
    return concepts, membership


def find_imagenet_concepts(
    job: Job, config: ImagenetConfig, encoders: Sequence[EncoderConfig]
) -> dict[str, Any]:
    """A word's probability is that of the classes with it, averaged over the `encoders`' heads."""
    directory = job.get_stage_directory(IMAGENET_STAGE)
    names = read_class_names(config.class_names)
    concepts, membership = build_word_concepts(names, job.data.vocabulary)
    heads = []
    for encoder in encoders:
        checkpoint, key = Checkpoint(encoder.name, encoder.revision), find_head_key(encoder)
        features = job.get_feature_cache(encoder).get_features(job.train_split).pooled
        heads.append((features, checkpoint[f"{key}.weight"].T, checkpoint[f"{key}.bias"]))

    def produce_predictions(rows: range) -> Iterator[Row]:
        for indices in batch_indices(rows, 256):
            logits = [
                features.read_batch(indices)["pooled"].astype(np.float32) @ kernel + bias
                for features, kernel, bias in heads
            ]
            probability = special.softmax(logits, -1).mean(0) @ membership
            recognised = probability >= _RECOGNITION_THRESHOLD
            yield from split_batch({"probability": probability, "recognised": recognised})

    job.distribution.run_on_chief(
        lambda: write_json(directory / "concepts.json", concepts.to_json())
    )
    row_count = len(job.train_split)
    job.distribution.build_table(
        directory / "train", row_count, produce_predictions, IMAGENET_STAGE
    )
    return {"concepts": len(concepts)}
