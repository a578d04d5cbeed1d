"""Our side of each comparison, through the code that training and captioning use."""

import dataclasses
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

import wsuic_tf
from benchmarks.speed import work
from wsuic_tf.core.data.input_pipeline import InputPipeline
from wsuic_tf.core.distribution.context import DistributionContext, resolve_precision
from wsuic_tf.core.encoders.loading import EncoderSource, load_encoder
from wsuic_tf.core.io.files import remove_path
from wsuic_tf.core.io.records import write_table
from wsuic_tf.core.jobs.feature_cache import FeatureCache
from wsuic_tf.core.jobs.stored_model import CaptionModel
from wsuic_tf.core.settings import (
    CaptionerConfig,
    CrossEntropyConfig,
    DecodingConfig,
    EncoderConfig,
    SelfCriticalConfig,
    TrainingConfig,
)
from wsuic_tf.core.text.vocabulary import END, Vocabulary
from wsuic_tf.core.training.cross_entropy import compute_cross_entropy
from wsuic_tf.core.training.features import FeatureSource
from wsuic_tf.core.training.pairs import Pairs, build_pair_row
from wsuic_tf.core.training.self_critical import CiderReward, compute_self_critical_terms
from wsuic_tf.core.training.task import OptimizerSpec, Task
from wsuic_tf.core.training.trainer import Trainer

_LOOP = {"batch_size": work.IMAGES, "clip_norm": None, "clip_value": 0.1}


def _create_untrained_model(
    architecture: str, precision: str, encoder: EncoderConfig | None = None
) -> CaptionModel:
    """It never ends a caption early, so that both sides decode every step."""
    width, precision = work.WIDTHS[architecture], resolve_precision(precision)
    config = CaptionerConfig(
        architecture=architecture,
        emb_dim=width,
        mem_dim=width,
        keep_prob=0.9 if architecture == "transformer" else 0.5,
        image_input="first_step",
    )
    network = encoder and load_encoder(encoder, precision)
    model = CaptionModel.create(
        config,
        Vocabulary(f"word{number}" for number in range(4, work.WORDS)),
        network.feature_dim if network else work.FEATURES,
        encoder,
        network and network.identity,
        DecodingConfig(beam_size=work.BEAM, max_caption_length=work.LENGTH),
        precision,
    )
    model.captioner.output_bias.assign(-100.0 * (np.arange(work.WORDS) == END))
    return model


def _create_features() -> dict[str, np.ndarray]:
    return {
        "grid": work.create_regions().astype(np.float16),
        "pooled": work.create_regions().mean(1),
    }


def _build_step(model: CaptionModel, compute_terms: Callable, config: TrainingConfig) -> work.Run:
    """One step of the training loop, including its input pipeline."""
    temporary = tempfile.TemporaryDirectory()
    directory, captioner, arrays = Path(temporary.name), model.captioner, _create_features()
    write_table(directory / "pairs", map(build_pair_row, work.create_captions()))
    pairs = Pairs.open(directory / "pairs", work.LENGTH + 1)
    features = FeatureSource(pairs.indices, lambda rows: {k: v[rows] for k, v in arrays.items()})
    task = Task(
        {"captioner": captioner},
        {"pairs": pairs.create_stream(features, work.CAPTIONS)},
        lambda batch, step: compute_terms(captioner.encode(batch, step.rng), batch, step),
        {"caption": 1.0},
        [OptimizerSpec(captioner.trainable_weights, 1e-5)],
        host_reward=CiderReward(pairs) if isinstance(config, SelfCriticalConfig) else None,
    )
    distribution = DistributionContext.create_local(captioner.precision)
    sizes = config.batch_size, config.max_steps
    pipeline = InputPipeline(task.streams, directory / "examples", *sizes, 0, distribution)
    trainer, iterator = Trainer(task, config, distribution, 0), pipeline.create_iterator(0)
    return lambda keep_alive=temporary: trainer.run_steps(iterator, 1)


def build_cross_entropy_step(arguments: work.WorkerArguments) -> work.Run:
    model = _create_untrained_model(arguments.subject, arguments.variant)
    config = CrossEntropyConfig(label_smoothing=0.2 * (arguments.subject == "aoanet"), **_LOOP)

    def compute_terms(encoded, batch, step):
        loss, _ = compute_cross_entropy(model.captioner, encoded, batch["targets"], config, step)
        return {"caption": loss}

    return _build_step(model, compute_terms, config)


def build_self_critical_step(arguments: work.WorkerArguments) -> work.Run:
    model = _create_untrained_model(arguments.subject, arguments.variant)
    config = SelfCriticalConfig(baseline="greedy", **_LOOP)

    def compute_terms(encoded, _, step):
        return compute_self_critical_terms(model.captioner, encoded, config, work.LENGTH, step)

    return _build_step(model, compute_terms, config)


def build_beam_search(arguments: work.WorkerArguments) -> work.Run:
    """With frozen kernels, and with XLA on a GPU, as in `caption`."""
    jit_compile = DistributionContext.create_local(arguments.variant).jit_compile
    decode = _create_untrained_model(arguments.subject, arguments.variant).freeze_decoder()
    traced = tf.function(decode, autograph=False, jit_compile=jit_compile)
    features = tf.nest.map_structure(tf.constant, _create_features())
    return lambda: traced(features)[0].numpy()


def build_encoding(arguments: work.WorkerArguments) -> work.Run:
    """Fills the feature cache, as `train` does; so the time includes writing it."""
    temporary = tempfile.TemporaryDirectory()
    directory = Path(temporary.name)
    (directory / "photos").mkdir()
    for photo in work.list_photos(arguments.shared_data):
        shutil.copy(photo, directory / "photos")
    sentences = arguments.shared_data / "flickr8k/unpaired/sentences.txt"
    split = wsuic_tf.prepare(directory / "data", directory / "photos", sentences).split("train")
    config = EncoderConfig(name=work.ENCODERS[arguments.subject][0])
    cache = FeatureCache(
        directory / "cache", config, DistributionContext.create_local(arguments.variant)
    )

    def fill_cache() -> None:
        remove_path(Path(temporary.name) / "cache")
        cache.get_features(split)

    return fill_cache


def build_captioning(arguments: work.WorkerArguments) -> work.Run:
    """What `wsuic caption` does after start-up, with Inception-v4 and an LSTM-512."""
    with tempfile.TemporaryDirectory() as job:
        _create_untrained_model("lstm", arguments.variant, EncoderConfig()).save(
            Path(job) / "model"
        )
        model = wsuic_tf.load(job, arguments.variant)
    return lambda: model.caption(work.list_photos(arguments.shared_data))


def build_job_captioning(arguments: work.WorkerArguments) -> work.Run:
    """A trained job. `variant` is `keras` or a LiteRT precision, optionally with `merged`."""
    runtime, *options = arguments.variant.split()
    model = CaptionModel.load(arguments.work_dir / "jobs" / arguments.subject / "model", "float32")
    if "merged" in options:  # A model from sentences alone does not depend on the image tower.
        encoder = model.encoder.model_copy(update={"merge_tokens": True})
        identity = EncoderSource(encoder).identity
        model = dataclasses.replace(model, encoder=encoder, encoder_identity=identity)
    with tempfile.TemporaryDirectory() as directory:
        model.save(path := Path(directory, "model"))
        if runtime != "keras":
            path = wsuic_tf.export(path, f"{path}.tflite", format="litert", precision=runtime)
        predictor = wsuic_tf.load(path)
    return lambda: predictor.caption(work.list_photos(arguments.shared_data))


def build_matrix_products(arguments: work.WorkerArguments) -> work.Run:
    """Large ones, to tell the hardware's rate."""
    matrix = tf.cast(tf.random.normal([2000, 2500]), resolve_precision(arguments.variant))
    count = work.PRODUCT_OPERATIONS // (2 * 2000 * 2500 * 2000)

    def multiply_matrices() -> None:
        for _ in range(count):
            product = tf.matmul(matrix, matrix, transpose_b=True)
        product[0, 0].numpy()  # Waits for a GPU.

    return multiply_matrices


if __name__ == "__main__":
    work.serve_timings(
        {
            "cross_entropy": build_cross_entropy_step,
            "self_critical": build_self_critical_step,
            "beam": build_beam_search,
            "encode": build_encoding,
            "caption": build_captioning,
            "caption_with_job": build_job_captioning,
            "products": build_matrix_products,
        }
    )
