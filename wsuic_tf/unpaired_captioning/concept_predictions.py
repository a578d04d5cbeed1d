"""The concepts recognised in each training image, as the captioner's stages read them."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import special

from wsuic_tf.core.io.arrays import batch_indices, sample_evenly
from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.io.files import read_json, write_json
from wsuic_tf.core.io.records import RecordTable
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.retrieval.matching import SentenceVectors
from wsuic_tf.core.text.concepts import Concepts
from wsuic_tf.core.training.matching_stage import MATCHING_STAGE, EmbeddingSpace
from wsuic_tf.core.training.pairs import get_pairs_directory
from wsuic_tf.unpaired_captioning.imagenet_concepts import IMAGENET_STAGE
from wsuic_tf.unpaired_captioning.settings import ConceptsConfig

CORPUS_STAGE = "corpus_concepts"
_MIN_LIFT, _MIN_FREQUENCY, _MAX_MENTION_RATE, _WORD_SMOOTHING = 0.01, 1e-5, 0.9, 1e-3
_PRIOR_IMAGES, _FREQUENCY_SENTENCES = 4096, 20_000


@dataclasses.dataclass(frozen=True)
class ConceptPredictions:
    """One kind of concept in the training images."""

    concepts: Concepts
    predictions: RecordTable
    annotations: RecordTable
    column: str
    labelled: frozenset[int]
    """The rows whose own labels, in `column` of `annotations`, override the predictions."""

    @classmethod
    def load(cls, job: Job, stage: str, config: ConceptsConfig) -> ConceptPredictions:
        """`stage` is `classifier`, `relations`, `corpus_concepts` or `imagenet_concepts`."""
        split, directory = job.train_split, job.get_stage_directory(stage)
        concepts: Concepts | None
        if stage in (CORPUS_STAGE, IMAGENET_STAGE):
            concepts = Concepts.from_json(read_json(directory / "concepts.json"))
            column, rows = "", []
        elif stage == "relations":
            concepts, column, rows = job.data.relations, "relations", split.with_relations.tolist()
        else:
            concepts, column, rows = job.data.objects, "objects", split.with_objects.tolist()
        assert concepts is not None
        labelled = frozenset(rows if config.trust_labels else ())
        predictions = RecordTable.open(directory / "train")
        return cls(concepts, predictions, split.annotations, column, labelled)

    def read_batch(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Confidence float32 [B, C], and what is recognised, bool [B, C]."""
        batch = self.predictions.read_batch(indices)
        confidence, recognised = batch["probability"], batch["recognised"]
        for position, index in enumerate(indices):
            if index in self.labelled:
                recognised[position] = self.annotations[index][self.column]
                # The prediction still ranks the given labels by their prominence.
                confidence[position] = (confidence[position] + recognised[position]) / 2
        return confidence, recognised

    @functools.cached_property
    def prior(self) -> np.ndarray:
        """Each concept's mean confidence, [C]."""
        indices = sample_evenly(range(len(self.predictions)), _PRIOR_IMAGES)
        return self.read_batch(indices)[0].mean(0)

    def compute_absence(self, indices: np.ndarray, captions: np.ndarray) -> np.ndarray:
        """For `captions` [B, S, T], the expected number [B, S] of absent concepts in each."""
        confidence, _ = self.read_batch(indices)
        presence = (confidence[..., None] * self.concepts.covers).max(1)
        mentions = self.concepts.find_mentions(captions.reshape(-1, captions.shape[-1]))
        return (mentions.reshape(*captions.shape[:2], -1) * (1 - presence[:, None])).sum(-1)


def compute_mention_log_odds(
    confidence: np.ndarray, prior: np.ndarray, frequency: np.ndarray
) -> np.ndarray:
    """How much likelier a caption of each image is to mention each class than any sentence, [B, C].

    `confidence` is [B, C]; its mean `prior` and the corpus's `frequency` of mention are [C]. Their
    ratio gives each class its own rate: a giraffe is nearly always mentioned, and a chair seldom.
    """
    lift = (confidence / np.maximum(prior, _MIN_FREQUENCY) + _MIN_LIFT) / (1 + _MIN_LIFT)
    frequency = frequency.clip(_MIN_FREQUENCY, _MAX_MENTION_RATE)
    return special.logit(np.minimum(frequency * lift, _MAX_MENTION_RATE)) - special.logit(frequency)


def build_likelihood_space(
    job: Job, labels: list[ConceptPredictions], words: ConceptPredictions | None, word_weight: float
) -> EmbeddingSpace:
    """Scores a sentence by the log-likelihood ratio of its concepts, given the image.

    `labels` are the predictions of labelled classes, and `words` those of ImageNet's words.
    """
    kinds = [*labels, *([words] if words else [])]

    def compute_vectors(sentences: RecordTable) -> tuple[np.ndarray, SentenceVectors]:
        sample = sentences.read_batch(sample_evenly(range(len(sentences)), _FREQUENCY_SENTENCES))
        frequencies = [kind.concepts.find_mentions(sample["tokens"]).mean(0) for kind in labels]

        def compute_weights(indices: np.ndarray) -> np.ndarray:
            parts = [
                compute_mention_log_odds(kind.read_batch(indices)[0], kind.prior, frequency)
                for kind, frequency in zip(labels, frequencies, strict=True)
            ]
            if words:
                smoothed = words.read_batch(indices)[0] + _WORD_SMOOTHING
                parts.append(word_weight * np.log(smoothed / (words.prior + _WORD_SMOOTHING)))
            return np.concatenate(parts, -1, dtype=np.float32)

        def find_mentions(indices: np.ndarray) -> np.ndarray:
            tokens = sentences.read_batch(indices)["tokens"]
            return np.concatenate([kind.concepts.find_mentions(tokens) for kind in kinds], -1)

        batches = map(compute_weights, batch_indices(range(len(job.train_split)), 1024))
        return np.concatenate(list(batches)), find_mentions

    return compute_vectors


def find_corpus_concepts(job: Job, config: ConceptsConfig) -> dict[str, Any]:
    """Concepts without labels: the corpus's content words, in each image's matched sentences."""
    directory = job.get_stage_directory(CORPUS_STAGE)
    sentences = RecordTable.open(job.get_stage_directory(MATCHING_STAGE) / "sentences")
    concepts = Concepts.from_sentences(
        (row["tokens"] for row in sentences),
        job.data.vocabulary,
        config.corpus_words,
        job.data.manifest["inputs"]["language"],
    )
    pairs = RecordTable.open(get_pairs_directory(job, MATCHING_STAGE))

    def produce_predictions(indices: range) -> Iterator[Row]:
        for pair in (pairs[index] for index in indices):
            share = pair["weights"] @ concepts.find_mentions(pair["tokens"]) / pair["weights"].sum()
            recognised = share >= config.corpus_threshold
            yield {"probability": share.astype(np.float32), "recognised": recognised}

    job.distribution.run_on_chief(
        lambda: write_json(directory / "concepts.json", concepts.to_json())
    )
    job.distribution.build_table(directory / "train", len(pairs), produce_predictions, CORPUS_STAGE)
    return {"concepts": len(concepts)}
