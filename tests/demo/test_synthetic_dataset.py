"""The synthetic scenes agree with their labels and sentences."""

import csv

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from wsuic_tf import UserError
from wsuic_tf.core.io.owned_files import list_files
from wsuic_tf.demo.synthetic_dataset import OBJECTS, RELATIONS, draw_scene, write_scenes

SCENES = [draw_scene(seed, 48) for seed in range(120)]


def test_relations_hold_between_the_masks():
    observed_relations = set()
    for scene in SCENES:
        centres = np.array([ndimage.center_of_mass(mask) for mask in scene.masks])
        for subject, relation, target in scene.relations:
            dy, dx = centres[target] - centres[subject]
            observed_relations.add(relation)
            if relation == "above":
                assert dy > 2 * abs(dx)
            elif relation == "next to":
                assert abs(dx) > 2 * abs(dy)
            else:
                assert ndimage.binary_fill_holes(scene.masks[target])[scene.masks[subject]].all()
    assert observed_relations == set(RELATIONS)


def test_sentences_name_exactly_the_objects_and_only_true_relations():
    for scene in SCENES:
        true_relations = {relation for _, relation, _ in scene.relations}
        for sentence in scene.sentences:
            assert {name for name in OBJECTS if name in sentence} == set(scene.objects)
            assert {name for name in RELATIONS if name in sentence} <= true_relations


def test_objects_of_one_class_touch():
    same_class_scenes = [s for s in SCENES if len(s.objects) > 1 and s.objects[0] == s.objects[1]]
    touching = [(ndimage.binary_dilation(s.masks[0]) & s.masks[1]).any() for s in same_class_scenes]
    assert len(same_class_scenes) > 10 and np.mean(touching) > 0.8


def test_written_files_match_the_ground_truth(tmp_path):
    files = write_scenes(tmp_path / "scenes", train=12, val=3, described=2, size=32, seed=1)
    for name, scene in files.truth.items():
        np.testing.assert_array_equal(Image.open(files.val / name), scene.image)

    def read_image_names(path):
        return {row["image"] for row in csv.DictReader(path.read_text().splitlines())}

    all_names = {path.name for path in files.train.iterdir()}
    assert read_image_names(files.objects) == read_image_names(files.relations) == all_names
    assert read_image_names(files.captions) == set(sorted(all_names)[:2])


def test_rewriting_replaces_only_unmodified_generated_files(tmp_path):
    files = write_scenes(tmp_path, train=3, val=1, size=16)
    (files.train / "mine.png").write_text("mine")
    write_scenes(tmp_path, train=2, val=1, size=24)
    assert list_files(files.train) == {"mine.png", "train-00000.png", "train-00001.png"}
    assert Image.open(files.train / "train-00000.png").size == (24, 24)
    files.sentences.write_text("My own sentence.")
    with pytest.raises(UserError, match=r"sentences\.txt is not a file that this command wrote"):
        write_scenes(tmp_path, train=2, val=1, size=16)
    assert files.sentences.read_text() == "My own sentence."
    assert Image.open(files.train / "train-00000.png").size == (24, 24)


def test_scenes_without_a_manifest_are_recognised_by_content(tmp_path):
    files = write_scenes(tmp_path, train=2, val=1, size=16)
    (tmp_path / ".wsuic-scenes.json").unlink()
    path = files.val / "val-00000.png"
    expected = path.read_bytes()
    Image.fromarray(files.truth[path.name].image).save(path, compress_level=0)
    write_scenes(tmp_path, train=2, val=1, size=16)
    assert path.read_bytes() == expected
