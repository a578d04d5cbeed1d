"""The keyed store: concurrent writers, and the repair of corrupt shards."""

import dataclasses
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from wsuic_tf.core.io.files import read_json
from wsuic_tf.core.io.records import RecordTable
from wsuic_tf.core.jobs.keyed_store import KeyedStore


@dataclasses.dataclass
class FakeWorker:
    """The `DistributionContext` of one worker in a cluster."""

    worker_index: int = 0
    thread_barrier: threading.Barrier = dataclasses.field(
        default_factory=lambda: threading.Barrier(1)
    )

    @property
    def worker_count(self):
        return self.thread_barrier.parties

    def barrier(self):
        self.thread_barrier.wait(timeout=60)


def request_squares(directory, numbers, worker=None):
    """Checks the table of the squares of `numbers`; returns the numbers that were computed."""
    computed = []

    def compute_rows(indices):
        computed.extend(numbers[index] for index in indices)
        return ({"square": np.array(numbers[index] ** 2)} for index in indices)

    store, keys = KeyedStore(directory, ["square"], shard_rows=4), list(map(str, numbers))
    table = store.get_tables(keys, compute_rows, worker or FakeWorker(), "")["square"]
    assert [row["square"] for row in table] == [number**2 for number in numbers]
    return computed


def request_concurrently(directory, *requests):
    with ThreadPoolExecutor(len(requests)) as executor:
        futures = [executor.submit(request_squares, directory, *request) for request in requests]
        return sorted(number for future in futures for number in future.result())


def build_cluster_requests(numbers):
    barrier = threading.Barrier(2)
    return [(numbers, FakeWorker(index, barrier)) for index in range(2)]


def find_shard(directory, key):
    [shard] = [path.parent for path in directory.glob("*/keys.json") if key in read_json(path)]
    return shard


def flip_bits(path, offset, mask=1):
    data = bytearray(path.read_bytes())
    data[offset] ^= mask
    path.write_bytes(data)


def test_concurrent_jobs_and_workers_compute_each_row_once(tmp_path):
    assert request_concurrently(tmp_path, *build_cluster_requests(range(30))) == list(range(30))
    computed = request_concurrently(tmp_path, [range(20, 70)], [range(90, 40, -1)])
    assert computed == list(range(30, 91))
    request_concurrently(tmp_path, *build_cluster_requests(range(150)), [range(160, 100, -1)])


@pytest.mark.parametrize("file_name", ["square.tfrecord", "square.index.json", "keys.json"])
def test_any_flipped_byte_recomputes_only_its_shard(tmp_path, file_name, caplog):
    request_squares(tmp_path, range(12))
    path = find_shard(tmp_path, "4") / file_name
    for offset in range(path.stat().st_size):
        caplog.clear()
        flip_bits(path, offset)
        assert request_squares(tmp_path, range(12)) == [4, 5, 6, 7], offset
        assert caplog.text.count(f"{path.parent} is corrupt") == 1
    path.unlink()
    assert request_squares(tmp_path, range(12)) == [4, 5, 6, 7]


def test_workers_share_the_repair_of_a_shard(tmp_path):
    request_squares(tmp_path, range(12))
    flip_bits(find_shard(tmp_path, "4") / "square.tfrecord", 20)
    assert request_concurrently(tmp_path, *build_cluster_requests(range(12))) == [4, 5, 6, 7]


def test_only_requested_shards_are_verified_and_only_once(tmp_path, monkeypatch):
    request_squares(tmp_path / "original", range(12))
    directory, verified = shutil.copytree(tmp_path / "original", tmp_path / "copy"), []
    monkeypatch.setattr(
        RecordTable, "verify_checksums", lambda table: verified.extend(table.shard_sizes)
    )
    assert request_squares(directory, [5, 6]) == request_squares(directory, [7]) == []
    assert verified == [str(find_shard(directory, "5") / "square.tfrecord")]


def test_corrupt_format1_index_never_gives_other_rows(format1_directory, tmp_path):
    shutil.copytree(format1_directory / "data/cache", tmp_path / "data/cache")
    original = min(tmp_path.rglob("pooled.index.npy"), key=lambda path: path.stat().st_size).parent
    keys, expected = read_json(original / "keys.json"), RecordTable([original / "pooled.tfrecord"])

    def compute_rows(indices):
        return (expected[index] for index in indices)

    for offset in range((original / "pooled.index.npy").stat().st_size):
        directory = tmp_path / f"store{offset}"
        shard = shutil.copytree(original, directory / original.name)
        flip_bits(shard / "pooled.index.npy", offset, 1 << offset // 8 % 8)
        store = KeyedStore(directory, ["pooled"], len(keys))
        table = store.get_tables(keys, compute_rows, FakeWorker(), "")["pooled"]
        for actual_row, expected_row in zip(table, expected, strict=True):
            np.testing.assert_array_equal(actual_row["pooled"], expected_row["pooled"])
