"""The order, sharding and padding of training batches."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from tests.tiny_jobs import get_two_device_strategy
from wsuic_tf import UserError
from wsuic_tf.core.data import input_pipeline
from wsuic_tf.core.data.input_pipeline import InputPipeline, Stream, trim_padding
from wsuic_tf.core.distribution.context import DistributionContext

ONE_DEVICE = DistributionContext(tf.distribute.get_strategy())
STREAM = Stream(
    np.arange(100, 110),
    lambda indices: ({"index": index} for index in indices),
    lambda batch, rng: batch | {"uniform": rng.sample_uniform(2)},
)


@pytest.fixture(params=[0, 2**20], ids=["streamed", "cached"])
def max_cached_bytes(request, monkeypatch):
    monkeypatch.setattr(input_pipeline, "MAX_CACHED_BYTES", request.param)


def read_steps(directory, first_step=0, distribution=ONE_DEVICE, step_count=5, stream=STREAM):
    pipeline = InputPipeline({"rows": stream}, directory, 4, step_count, 1, distribution)
    steps = itertools.islice(pipeline.create_iterator(first_step), step_count - first_step)
    batches = [b for step in steps for b in distribution.strategy.experimental_local_results(step)]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


@pytest.mark.usefixtures("max_cached_bytes")
def test_each_epoch_is_a_new_permutation(tmp_path):
    first, second = np.split(read_steps(tmp_path)["index"], 2)
    assert sorted(first) == sorted(second) == STREAM.indices.tolist()
    assert first.tolist() != second.tolist()


@pytest.mark.usefixtures("max_cached_bytes")
def test_batches_do_not_depend_on_the_first_step_or_device_count(tmp_path):
    expected = read_steps(tmp_path / "one")
    resumed = read_steps(tmp_path / "resumed", first_step=3)
    split = read_steps(tmp_path / "two", 0, DistributionContext(get_two_device_strategy()))
    for name, values in expected.items():
        np.testing.assert_array_equal(resumed[name], values[12:])
        np.testing.assert_array_equal(split[name], values)
    assert len(np.unique(expected["uniform"])) == 40


def test_workers_stream_disjoint_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(input_pipeline, "MAX_CACHED_BYTES", 0)
    distribution = DistributionContext(get_two_device_strategy())
    (reader,) = InputPipeline({"rows": STREAM}, tmp_path, 4, 5, 1, distribution)._readers
    datasets = (reader.build_dataset(tf.distribute.InputContext(2, i, 2), 0) for i in (0, 1))
    first, second = (
        {int(i) for batch in dataset.take(5) for i in batch["index"]} for dataset in datasets
    )
    assert not first & second and first | second == set(STREAM.indices.tolist())


def test_run_shorter_than_an_epoch_reads_only_its_examples(tmp_path):
    requested = []

    def read_examples(indices):
        requested.extend(indices)
        return STREAM.read_examples(indices)

    stream = Stream(np.arange(10**6), read_examples)
    assert sorted(read_steps(tmp_path, step_count=2, stream=stream)["index"]) == sorted(requested)
    assert len(set(requested)) == 8


def test_single_example_fills_every_batch(tmp_path):
    stream = Stream(np.array([7]), STREAM.read_examples)
    assert read_steps(tmp_path, stream=stream)["index"].tolist() == [7] * 20


def test_indivisible_batch_size_raises_user_error(tmp_path):
    with pytest.raises(UserError, match=r"batch_size \(3\) .* device count \(2\)"):
        InputPipeline(
            {"rows": STREAM}, tmp_path, 3, 1, 1, DistributionContext(get_two_device_strategy())
        )


@pytest.mark.parametrize(
    ("used_length", "multiple", "expected"), [(0, 1, 1), (3, 1, 3), (3, 8, 8), (9, 8, 12)]
)
def test_trim_padding_rounds_up_to_a_bucket(used_length, multiple, expected):
    tokens = tf.constant([[0] * 12, [5] * used_length + [0] * (12 - used_length)])
    np.testing.assert_array_equal(trim_padding(tokens, -1, multiple), tokens[:, :expected])
