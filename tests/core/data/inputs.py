"""Writes the inputs of `prepare` and reads its results."""

import json
from pathlib import Path

import numpy as np
from PIL import Image


def create_photo(seed, size=(32, 32)):
    """Returns a smooth image that differs from that of every other seed."""
    pixels = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def write_photo(name, seed):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    create_photo(seed).save(name)


def write_file(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return name


def read_column(dataset, split, name):
    return [row[name] for row in dataset.split(split).annotations]


def read_sentence_texts(dataset):
    return [row["text"] for row in dataset.sentences]


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}
