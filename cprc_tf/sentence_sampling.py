"""Sentences sampled from the warm-up captioner, where there are too few to match.

A few captions, each matched to many images, would teach a captioner to memorise them.
"""

import numpy as np
import tensorflow as tf

from cprc_tf.settings import CprcRecipe
from wsuic_tf.core.captioners.decoding import Decoder, sample_captions
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.io.arrays import Batch, batch_indices
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.text.vocabulary import END
from wsuic_tf.core.training.features import load_image_features

_TEMPERATURE, _BATCH_SIZE, _MAX_PER_IMAGE = 0.6, 256, 4


def sample_sentences(job: Job, recipe: CprcRecipe, described: np.ndarray) -> list[str]:
    """Distinct sampled captions of the training images, at most enough to fill `pool_size`."""
    split = job.train_split
    caption_count = sum(len(split.annotations[index]["captions"]) for index in described)
    missing_count = recipe.pool_size - len(job.data.sentences) - caption_count
    if missing_count <= 0:
        return []
    features = load_image_features(job, recipe, split)
    model = CaptionModel.load(
        job.get_stage_directory("warmup") / "model", job.distribution.precision
    )
    signature = features.signature | {"seed": tf.TensorSpec([2], tf.int64)}

    @tf.function(
        input_signature=[signature], autograph=False, jit_compile=job.distribution.jit_compile
    )
    def sample_batch(batch: Batch) -> tf.Tensor:
        encoded = model.captioner.encode(batch, StatelessRng())
        decoder = Decoder.create(model.captioner, encoded, _TEMPERATURE)
        max_length = model.decoding.max_caption_length
        return sample_captions(decoder, 1, max_length, StatelessRng(batch["seed"]))[:, 0]

    sample_count = min(missing_count, _MAX_PER_IMAGE * len(split))
    indices = np.linspace(0, len(split) - 1, sample_count).round().astype(int)
    batches = (
        features.read_batch(batch) | {"seed": np.array([job.seed, batch_index], np.int64)}
        for batch_index, batch in enumerate(batch_indices(indices, _BATCH_SIZE))
    )
    captions = (tokens for batch in job.distribution.map(sample_batch, batches) for tokens in batch)
    return list(dict.fromkeys(model.vocabulary.decode(t) for t in captions if END in t))
