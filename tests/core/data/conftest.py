"""Small input files in a temporary working directory."""

import pytest

from tests.core.data.inputs import write_file, write_photo


@pytest.fixture
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["train/1.jpg", "train/2.jpg", "train/3.png", "val/1.jpg"]):
        write_photo(name, seed)
    write_file("sentences.txt", "Two dogs run.\nA man rides a bike.\n")
    write_file("objects.csv", "image,label\n1.jpg,dog\n1.jpg,zebra\n2.jpg,\nother.jpg,cat\n")
    write_file("val.csv", "image,caption\n1.jpg,A secret giraffe\n")
