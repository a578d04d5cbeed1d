"""From recognised concepts to keywords, sentence likelihoods and the pair-free criterion."""

import dataclasses
import json
import types

import numpy as np
import pytest
import safetensors.numpy
from scipy import special

from tests.tiny_encoders import write_resnet
from wsuic_tf import UserError
from wsuic_tf.core.io.arrays import stack_padded
from wsuic_tf.core.io.records import write_table
from wsuic_tf.core.jobs.job import Job
from wsuic_tf.core.settings import EncoderConfig, Recipe
from wsuic_tf.core.text.concepts import Concepts
from wsuic_tf.core.text.vocabulary import END, Vocabulary
from wsuic_tf.core.training.pairs import MixedPairs, Pairs, build_pair_row
from wsuic_tf.unpaired_captioning import imagenet_concepts
from wsuic_tf.unpaired_captioning.concept_predictions import (
    ConceptPredictions,
    build_likelihood_space,
    compute_mention_log_odds,
)
from wsuic_tf.unpaired_captioning.criterion import ConsensusCriterion
from wsuic_tf.unpaired_captioning.pseudo_pairs import select_keywords
from wsuic_tf.unpaired_captioning.settings import (
    ConceptsConfig,
    ImagenetConfig,
    PseudoPairsConfig,
)

VOCABULARY = Vocabulary.build(["a dog dogs cat man person and riding on the beach"])


def encode_captions(*texts):
    return stack_padded([np.array(VOCABULARY.encode(text)) for text in texts])


def create_predictions(directory, names, rows, kind="nouns"):
    rows = np.float32(rows)
    table = write_table(directory, ({"probability": p, "recognised": p > 0.5} for p in rows))
    concepts = Concepts.from_names(names, VOCABULARY, kind=kind)
    return ConceptPredictions(concepts, table, table, "", frozenset())


def create_pairs(directory, *images):
    write_table(directory, (build_pair_row(encode_captions(*t) if t else []) for t in images))
    return Pairs.open(directory, 9)


def test_each_class_has_its_own_mention_rate():
    """Both are in a tenth of the images; one is named in 8% of the sentences, the other in 1%."""
    frequency = np.array([0.08, 0.01])
    log_odds = compute_mention_log_odds(
        np.array([[1.0, 1], [0.1, 0.1]]), np.full(2, 0.1), frequency
    )
    rates = special.expit(log_odds + special.logit(frequency))
    np.testing.assert_allclose(rates, [[0.8, 0.1], frequency], rtol=0.02)


def test_imagenet_words_separate_sentences_that_have_the_same_objects(tmp_path):
    objects = create_predictions(tmp_path / "objects", ["dog", "cat"], [[1, 0], [1, 0], [0, 1]])
    words = create_predictions(tmp_path / "words", ["beach"], [[0.9], [0], [0]])
    tokens = encode_captions("a dog", "a dog on the beach", "a cat")
    sentences = write_table(tmp_path / "sentences", ({"tokens": row} for row in tokens))
    job = types.SimpleNamespace(train_split=range(3))
    images, read_vectors = build_likelihood_space(job, [objects], words, 0.5)(sentences)
    scores = images @ read_vectors(np.arange(3)).T
    assert scores.argmax(1).tolist() == [1, 0, 2]
    assert scores[0, 1] - scores[0, 0] == pytest.approx(0.5 * np.log(0.901 / 0.301), abs=1e-5)


def test_absence_counts_a_hyponym_as_evidence(tmp_path):
    objects = create_predictions(tmp_path / "t", ["man", "person", "dog"], [[0.9, 0.2, 0.3]])
    captions = encode_captions("a person", "a man and dogs", "the beach")
    absence = objects.compute_absence(np.array([0]), captions[None])
    np.testing.assert_allclose(absence, [[0.1, 0.1 + 0.7, 0]], atol=1e-6)


def test_relations_are_keywords_after_the_object_classes(tmp_path):
    objects = create_predictions(tmp_path / "objects", ["cat", "man"], [[0.1, 0.7]])
    relations = create_predictions(tmp_path / "relations", ["riding"], [[0.9]], "verbs")
    batch = select_keywords([objects, relations], np.array([0]), PseudoPairsConfig(), 0)
    assert batch["recognised"].numpy().tolist() == [[3, 2]]
    keywords = Concepts.from_parts([objects.concepts, relations.concepts])
    assert keywords.find_mentions(encode_captions("a man riding")).tolist() == [[False, True, True]]


def test_mixed_pairs_divide_each_images_weight(tmp_path):
    first = create_pairs(tmp_path / "first", ["a dog"], [])
    other = create_pairs(tmp_path / "other", ["a cat", "a man riding"], ["the beach"])
    mixed = MixedPairs.from_pairs(first, other, 0.8)
    batch = mixed.read_references(mixed.indices)
    weights = [
        {VOCABULARY.decode(t): round(float(w), 5) for t, w in zip(*row, strict=True) if w}
        for row in zip(batch["references"], batch["reference_weights"], strict=True)
    ]
    assert weights == [{"a dog": 0.2, "a cat": 0.4, "a man riding": 0.4}, {"the beach": 1}]


def test_criterion_is_cider_against_each_images_references(tmp_path):
    texts = ["dog on the beach", "a man riding cat"]
    criterion = ConsensusCriterion(create_pairs(tmp_path / "pairs", texts[:1], texts[1:]))
    tokens = np.pad(encode_captions(*texts), [(0, 0), (0, 1)], constant_values=END)
    assert criterion(np.array([0, 1]), tokens)["score"] == pytest.approx(10)
    assert criterion(np.array([1, 0]), tokens)["score"] == 0


def test_imagenet_word_probability_is_that_of_its_classes(tmp_path, scene_data, tiny_resnet):
    directory, rng = write_resnet(tmp_path / "encoder"), np.random.default_rng(0)
    kernel, bias = rng.normal(size=(1000, 32)).astype("f"), np.zeros(1000, "f")
    bias[:3] = 9
    tensors = safetensors.numpy.load_file(directory / "model.safetensors")
    tensors |= {"fc.weight": kernel, "fc.bias": bias}
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")
    names = ["red star, Sea Stars", "star of the sea", "red wine", *["other"] * 997]
    (tmp_path / "config.json").write_text(json.dumps({"id2label": dict(enumerate(names))}))

    config, encoder = ImagenetConfig(class_names=str(tmp_path)), EncoderConfig(name=str(directory))
    candidates = [encoder, None, EncoderConfig(name=str(tiny_resnet)), encoder]
    assert imagenet_concepts.find_imagenet_encoders(config, candidates) == [encoder]
    job = Job.open(scene_data, tmp_path / "job", tmp_path / "cache", "float32", Recipe())
    imagenet_concepts.find_imagenet_concepts(job, config, [encoder])
    words = ConceptPredictions.load(job, "imagenet_concepts", ConceptsConfig())
    pooled = job.get_feature_cache(encoder).get_features(job.train_split).pooled[5]["pooled"]
    classes = special.softmax(kernel @ pooled + bias)
    assert words.concepts.names == ("red", "star")
    expected = [classes[0] + classes[2], classes[0] + classes[1]]
    np.testing.assert_allclose(words.read_batch(np.array([5]))[0][0], expected, rtol=1e-3)

    # A corpus in another language has none of the words; its sentences are matched without them.
    (tmp_path / "config.json").write_text(json.dumps({"id2label": dict.fromkeys(range(1000), "x")}))
    job = dataclasses.replace(job, directory=tmp_path / "foreign")
    assert imagenet_concepts.find_imagenet_concepts(job, config, [encoder]) == {"concepts": 0}
    no_words = ConceptPredictions.load(job, "imagenet_concepts", ConceptsConfig())
    with_words, without_words = (
        build_likelihood_space(job, [words], extra, 0.5)(job.data.sentences)
        for extra in (no_words, None)
    )
    np.testing.assert_array_equal(with_words[0], without_words[0])
    np.testing.assert_array_equal(with_words[1](np.arange(9)), without_words[1](np.arange(9)))

    with pytest.raises(UserError, match="does not name 1000 classes"):
        imagenet_concepts.read_class_names(str(directory))
