"""CPRC's equations, on worked values, and where their gradients go."""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
from scipy import special

from cprc_tf import labeled_split, losses, objective
from cprc_tf.augmentation import AugmentedViews, sample_cell_masks
from cprc_tf.classifier import compute_sentence_embedding
from cprc_tf.objective import Objective
from cprc_tf.pixel_views import create_pixel_view, import_augment_module
from cprc_tf.settings import ConsistencyConfig, CprcRecipe
from tests.tiny_jobs import build_tiny_overrides
from wsuic_tf import UserError
from wsuic_tf.core.data.input_pipeline import InputPipeline
from wsuic_tf.core.distribution.rng import StatelessRng
from wsuic_tf.core.io.weights import get_named_weights
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.settings.recipes import load_recipe
from wsuic_tf.core.text.vocabulary import END
from wsuic_tf.core.training.captioning import CaptionerStage
from wsuic_tf.core.training.features import load_image_features
from wsuic_tf.core.training.pairs import Pairs
from wsuic_tf.core.training.task import TrainingStep

IMAGE = np.float32([[[0.9, 0.1], [0.8, 0.2], [0.6, 0.1]]])
SENTENCE = np.float32([[[0.7, 0.2], [0.7, 0.4], [0.2, 0.3]]])


def create_outputs(probabilities):
    return losses.ModalityOutputs(
        tf.constant(2 * probabilities), tf.constant(special.logit(probabilities))
    )


def compute_losses(**settings):
    both = losses.compute_consistency_losses(
        create_outputs(IMAGE), create_outputs(SENTENCE), ConsistencyConfig(**settings)
    )
    return [float(tf.reduce_sum(loss)) for loss in both]


def test_consistency_losses_match_worked_values():
    prediction, relation = compute_losses()
    assert prediction == pytest.approx(3.417556, abs=1e-5)
    assert relation == pytest.approx(0.00660977, abs=1e-6)


def test_ablation_losses_match_worked_values():
    hard = -np.log([0.7, 0.8, 0.7, 0.6, 0.2, 0.7]).sum()
    assert compute_losses(prediction_consistency="pseudo_label")[0] == pytest.approx(hard, abs=1e-5)
    for kind, value in {"augmentation": 0.15, "semantic": 0.05, "embedding": 0.2}.items():
        assert compute_losses(relation_consistency=kind)[1] == pytest.approx(value, abs=1e-6)


def test_confidence_gate_reads_the_original_view():
    logits = special.logit(np.float32([[[0.05, 0.09], [0.9, 0.9]], [[0.2, 0.01], [0.01, 0.01]]]))
    assert losses.compute_confidence_gate(logits, 0.1).numpy().tolist() == [0, 1]


def test_identical_views_have_a_finite_gradient():
    same = tf.Variable(tf.fill([1, 3, 2], 0.5))
    with tf.GradientTape() as tape:
        loss = losses.compute_relation_consistency(tf.constant(IMAGE), same)
    np.testing.assert_array_equal(tape.gradient(loss, same), np.zeros((1, 3, 2)))


def test_sentence_embedding_is_the_mean_up_to_its_end_token():
    hidden = tf.constant([[[1.0], [3.0], [100.0]]])
    assert compute_sentence_embedding(hidden, tf.constant([[7, END, 0]])).numpy().tolist() == [
        [2.0]
    ]


def test_cell_view_masks_one_block():
    masks = sample_cell_masks(
        tf.constant(np.random.default_rng(0).random((5, 3, 16))), True
    ).numpy()
    for hidden in ~masks.reshape(-1, 4, 4):
        assert hidden.sum() == 4 and np.ptp(np.argwhere(hidden), axis=0).tolist() == [1, 1]


@pytest.mark.parametrize("kind", ["pixels", "strong"])
def test_pixel_view_is_occluded_and_repeatable(kind):
    pixels = tf.constant(np.random.default_rng(0).integers(100, size=(32, 32, 3)), tf.uint8)
    transform = tf.function(create_pixel_view(kind, 0).transform, autograph=False)
    first, again, other = (
        transform(pixels, tf.constant([n, 0], tf.int64)).numpy() for n in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, again)
    assert (first != other).any()
    grey = (first == 128).all(-1)
    assert grey.mean() >= 1 / 16
    assert (first == pixels.numpy())[~grey].all() == (kind == "pixels")


@pytest.fixture
def find_trained_layers(tmp_path, scene_data, tiny_resnet):
    """For some settings: the names of the layers that each loss term's gradient reaches."""

    def find_layers(**settings):
        literal = {"lambda1": 0.01, "lambda2": 10, "sentence_embedding": "states", "tau": 0.1}
        overrides = build_tiny_overrides(
            "cprc", tiny_resnet, max_caption_length=3, **(literal | settings)
        )
        recipe = load_recipe(CprcRecipe, "cprc", overrides)
        job = Job.open(scene_data, tmp_path, None, "float32", recipe)
        labeled_split.run_described_stage(job, recipe)
        pairs = Pairs.open(tmp_path / "described" / "pairs", 3)
        views = AugmentedViews(job, recipe, labeled_split.select_consistency_images(job, recipe))
        classes = labeled_split.ClassTargets(job, recipe.prediction, pairs, pairs.indices)
        features = load_image_features(job, recipe, job.train_split)
        stage = CaptionerStage(job, recipe, "cross_entropy", features)
        task = Objective(stage, recipe, recipe.cross_entropy, pairs, classes, views).create_task(
            False
        )
        directory = tempfile.mkdtemp(dir=tmp_path)
        pipeline = InputPipeline(task.streams, Path(directory), 4, 1, 0, job.distribution)
        batch = next(pipeline.create_iterator(0))
        step = TrainingStep(StatelessRng(tf.ones(2, tf.int64)), tf.constant(0, tf.int64), None)
        with tf.GradientTape(persistent=True) as tape:
            terms = task.compute_losses(batch, step)
        variables = {
            name: weight.value
            for model in task.models.values()
            for name, weight in get_named_weights(model).items()
        }
        return {
            term: {
                name.partition("/")[0]
                for name, gradient in tape.gradient(terms[term].total, variables).items()
                if gradient is not None and np.any(tf.convert_to_tensor(gradient))
            }
            for term in task.loss_weights
        }

    return find_layers


def test_each_term_trains_the_expected_layers(find_trained_layers):
    layers = find_trained_layers()
    assert "output_projection" in layers["caption"] and "class_logits" not in layers["caption"]
    assert {"class_logits", "grid_projection", "embedding"} <= layers["prediction"]
    for term in ("prediction_consistency", "relation_consistency"):
        assert {"grid_projection", "embedding", "gate"} <= layers[term]
        assert (
            not {"output_projection", "output_bias", "first_hidden", "class_logits"} & layers[term]
        )


def test_consistency_of_words_reaches_the_vocabulary_layer(find_trained_layers):
    layers = find_trained_layers(sentence_embedding="words")
    assert layers.keys() == {"caption", "prediction", "consistency"}
    assert {"word_vectors", "class_logits"} <= layers["prediction"]
    assert "embedding" not in layers["prediction"]
    assert {"output_projection", "output_bias", "grid_projection"} <= layers["consistency"]
    assert not {"word_vectors", "class_logits"} & layers["consistency"]


def test_each_sampled_caption_is_credited_with_its_own_consistency(monkeypatch):
    """One image has two views, each with two captions of one word. Word 4 predicts the class."""
    recipe = load_recipe(CprcRecipe, "cprc", {"views": 1, "word_samples": 2, "lambda2": 0})
    instance = object.__new__(Objective)
    instance.recipe, instance.captioner, instance.max_length = recipe, None, 1
    instance.classifier = mock.Mock(side_effect=lambda embeddings, frozen: embeddings)
    instance.classifier.embed_words = lambda tokens: tf.where(tokens == 4, 2.0, -2.0)
    monkeypatch.setattr(objective, "Decoder", mock.Mock())
    monkeypatch.setattr(objective, "sample_captions", lambda *_: tf.constant([[[4], [5]]] * 2))
    monkeypatch.setattr(objective, "compute_policy_loss", lambda *arguments: arguments[3])
    image = create_outputs(np.float32([[[0.9], [0.25]]]))
    advantages = instance._compute_word_terms(None, image, tf.ones(1), None)["consistency"]
    # With a target of p, the logit 2 costs 4p - 2 less than the logit -2; there are two views.
    expected = 2 * recipe.consistency.lambda1 * np.array([[1.6, -1.6], [-1, 1]])
    np.testing.assert_allclose(advantages[..., 0], expected, atol=1e-5)


def test_freeze_classifier_and_tau_control_the_gradients(find_trained_layers):
    assert "class_logits" in find_trained_layers(freeze_classifier=False)["prediction_consistency"]
    assert not find_trained_layers(tau=1.0)["prediction_consistency"]


@pytest.mark.parametrize(
    ("settings", "absent"),
    [
        ({"lambda1": 0, "consistency_images": "described"}, {"prediction_consistency"}),
        (
            {"lambda2": 0, "prediction_consistency": "pseudo_label", "architecture": "transformer"},
            {"relation_consistency"},
        ),
        ({"relation_consistency": "augmentation", "architecture": "updown"}, set()),
        ({"relation_consistency": "embedding", "architecture": "att2in"}, set()),
        ({"relation_consistency": "semantic", "architecture": "lstm", "classes": "words"}, set()),
        ({"augmentation": "strong", "views": 1, "tau": 0, "undescribed_share": 0.25}, set()),
    ],
)
def test_each_ablation_trains_its_terms(find_trained_layers, settings, absent):
    layers = find_trained_layers(**settings)
    terms = {"caption", "prediction", "prediction_consistency", "relation_consistency"}
    assert layers.keys() == terms - absent and all(layers.values())


def test_missing_tf_models_official_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "official.vision.ops", None)
    with pytest.raises(UserError, match="pip install --no-deps tf-models-official"):
        import_augment_module()
