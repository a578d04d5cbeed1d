"""CHAIR on worked examples, from Python and from files."""

import json

import pytest

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.metrics.chair import ObjectLabels
from wsuic_tf.core.metrics.evaluation import evaluate
from wsuic_tf.core.metrics.scores import score_captions

CAPTIONS = {
    "a.jpg": "Two puppies and a cat on a bench",  # dog: label; cat: absent; bench: reference.
    "b.jpg": "a man eats a hot dog",  # person and hot dog: labels.
    "c.jpg": "a toaster next to a toaster",  # Absent, twice.
    "d.jpg": "a blue sky",
}
REFERENCES = {"a.jpg": ["an old bench"], "b.jpg": ["lunch"], "c.jpg": ["a cat"], "d.jpg": ["sky"]}
OBJECTS = "image,label\na.jpg,dog\nb.jpg,person\nb.jpg,hot dog\nc.jpg,cat\nother.jpg,bench\n"


@pytest.fixture
def arguments(tmp_path):
    contents = {
        "results.json": json.dumps(CAPTIONS),
        "references.json": json.dumps(REFERENCES),
        "objects.csv": OBJECTS,
        "groups.txt": "person,man\ndog,puppy\ntoaster\n",
    }
    for name, content in contents.items():
        (tmp_path / name).write_text(content)
    return {name.partition(".")[0]: tmp_path / name for name in contents} | {"metrics": ["chair"]}


def test_worked_example(arguments, tmp_path, caplog):
    scores = evaluate(**arguments, output=tmp_path / "scores.json").scores
    expected = {"CHAIRs": 2 / 4, "CHAIRi": 3 / 7}
    assert json.loads((tmp_path / "scores.json").read_text()) == pytest.approx(expected)
    assert scores.per_image["CHAIRs"].tolist() == [1, 0, 1, 0]
    assert scores.per_image["CHAIRi"] == pytest.approx([1 / 3, 0, 1, 0])
    assert "no entry for 1 of the 4 images" in caplog.text


def test_builtin_synonyms_apply_without_groups(arguments):
    overall = evaluate(**arguments | {"groups": None}).scores.overall
    assert overall == pytest.approx({"CHAIRs": 1 / 4, "CHAIRi": 1 / 5})


def test_comparison_pools_mentions_in_each_resample(arguments, tmp_path):
    (tmp_path / "other.json").write_text(json.dumps(dict.fromkeys(CAPTIONS, "a toaster")))
    differences = evaluate(**arguments, compare=tmp_path / "other.json").differences
    assert differences["CHAIRs"].value == -0.5
    assert differences["CHAIRi"].value == pytest.approx(3 / 7 - 1)
    # 1 in 16 resamples has only images b and d, only a and c, or only c and d.
    assert differences["CHAIRs"].interval == differences["CHAIRi"].interval == (-1, 0)


@pytest.mark.parametrize(
    ("caption", "labels", "expected_counts"),
    [
        ("a baby elephant and a baby", ["elephant"], [1, 1, 2]),
        ("a toilet seat on train tracks", ["toilet"], [0, 0, 1]),
        ("an animal", ["elephant"], [0, 0, 1]),
        ("an elephant", ["animal"], [1, 1, 1]),
    ],
)
def test_compounds_and_hypernyms(caption, labels, expected_counts):
    groups = [["person", "baby"], ["chair", "seat"], ["animal", "elephant"]]
    objects = ObjectLabels([labels], groups, ["train", "elephant"])
    scores = score_captions([caption], [["a photo"]], ["chair"], objects=objects)
    assert scores.chair_counts.tolist() == [expected_counts]


def test_character_tokens():
    objects = ObjectLabels([["自行车"]], class_names=["汽车"])
    scores = score_captions(["自行车和汽车"], [["一条街道"]], ["chair"], objects=objects)
    assert scores.overall == {"CHAIRs": 1, "CHAIRi": 0.5}


def test_invalid_arguments_raise_user_error(arguments):
    with pytest.raises(UserError, match="requires --objects"):
        evaluate(**arguments | {"objects": None})
    with pytest.raises(UserError, match="add chair to --metrics"):
        evaluate(**arguments | {"metrics": ["bleu"]})
    with pytest.raises(UserError, match="is an input"):
        evaluate(**arguments, output=arguments["groups"], overwrite=True)
    arguments["objects"].write_text("image,label\nother.jpg,dog\n")
    with pytest.raises(UserError, match="labels none of the scored images"):
        evaluate(**arguments)
