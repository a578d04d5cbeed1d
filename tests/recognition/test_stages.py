"""Object recognition as a recipe runs it, from training to `Recogniser`."""

import numpy as np

import wsuic_tf
from tests.tiny_encoders import write_dinov2
from tests.tiny_jobs import build_tiny_overrides
from wsuic_tf.core.io.records import RecordTable
from wsuic_tf.recognition import Recogniser


def test_patch_classifier_gives_instances_without_relations(tmp_path, scenes, scene_data):
    settings = {"image_size": 56, "threshold": 0.05, "use_relations": False, "drift_images": 1}
    overrides = build_tiny_overrides("wsuic", write_dinov2(tmp_path / "dinov2"), **settings)
    job_dir, stages = tmp_path / "job", ["classifier", "irnet", "instances"]
    wsuic_tf.train(scene_data, job_dir, "wsuic_dino", overrides, stages=stages, precision="float32")
    assert not (job_dir / "instances/train").exists()

    recogniser = Recogniser(job_dir, "float32")
    recognition = recogniser.recognise(min(scenes.train.iterdir()))
    stored = RecordTable.open(job_dir / "classifier/train")[0]["probability"]
    expected = [stored[recogniser.names.index(name)] for name in recognition.objects]
    np.testing.assert_allclose(list(recognition.objects.values()), expected, atol=2e-3)
    assert recognition.instances and not recognition.relations
    for name, instance in recognition.instances:
        assert instance.mask.shape == (64, 64) and 0 < instance.score <= recognition.objects[name]
