"""The `matching` stage of either method: every training image gets the sentences that fit it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from wsuic_tf.core.io.arrays import batch_indices
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.io.records import RecordTable, write_table
from wsuic_tf.core.jobs.feature_cache import embed_sentences
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.retrieval.matching import SentenceVectors, match_sentences, normalize_vectors
from wsuic_tf.core.settings import EncoderConfig, MatchingConfig
from wsuic_tf.core.training.pairs import build_pair_row, get_pairs_directory

MATCHING_STAGE = "matching"
type EmbeddingSpace = Callable[[RecordTable], tuple[np.ndarray, SentenceVectors]]
"""The sentences to the training images' vectors [I, D] and the sentences' vectors."""


def build_similarity_space(job: Job, encoder: EncoderConfig) -> EmbeddingSpace:
    """Cosine similarity under an image-text model."""

    def compute_vectors(sentences: RecordTable) -> tuple[np.ndarray, SentenceVectors]:
        texts = embed_sentences(
            job.cache_dir, encoder.name, sentences, job.distribution, encoder.revision
        )
        pooled = job.get_feature_cache(encoder).get_features(job.train_split).pooled
        batches = map(pooled.read_batch, batch_indices(range(len(pooled)), 1024))
        images = np.concatenate([normalize_vectors(batch["pooled"]) for batch in batches])
        return images, lambda indices: normalize_vectors(texts.read_batch(indices)["embedding"])

    return compute_vectors


def run_matching(
    job: Job,
    config: MatchingConfig,
    space: EmbeddingSpace,
    described: np.ndarray,
    extra_sentences: Iterable[str] = (),
) -> dict[str, Any]:
    """Writes `matching/pairs`. The `described` images keep their own captions.

    The candidates are the corpus, those captions and `extra_sentences`.
    """
    directory, annotations = job.get_stage_directory(MATCHING_STAGE), job.train_split.annotations
    encode = job.data.vocabulary.encode

    def iterate_candidates() -> Iterator[Row]:
        corpus = (sentence["text"] for sentence in job.data.sentences)
        captions = (text for index in described for text in annotations[index]["captions"])
        for source in (corpus, captions, extra_sentences):
            for text in source:
                if tokens := encode(text):
                    yield {"text": text, "tokens": np.array(tokens, np.int32)}

    job.distribution.run_on_chief(
        lambda: write_table(directory / "sentences", iterate_candidates(), 2**16)
    )
    sentences = RecordTable.open(directory / "sentences")
    if not len(sentences):
        raise UserError("matching needs sentences; run prepare with --sentences or --captions")
    selected, weights = match_sentences(*space(sentences), len(sentences), config, job.seed)
    described_set = set(described.tolist())

    def produce_pairs(indices: range) -> Iterator[Row]:
        for index in indices:
            if index in described_set:
                captions = annotations[index]["captions"]
                yield build_pair_row([np.array(encode(text)) for text in captions])
            else:
                matches = [sentences[match]["tokens"] for match in selected[index]]
                yield build_pair_row(matches, weights[index])

    pairs_directory = get_pairs_directory(job, MATCHING_STAGE)
    job.distribution.build_table(pairs_directory, len(annotations), produce_pairs, "Writing pairs")
    return {"sentences": len(sentences), "share_used": len(np.unique(selected)) / len(sentences)}
