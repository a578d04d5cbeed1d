"""Synthetic scenes whose objects, masks, relations and sentences are all known.

The demos and the tests train on them, so that neither needs a data set.
"""

import collections
import csv
import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from wsuic_tf.core.io import owned_files
from wsuic_tf.core.io.files import read_json, write_json
from wsuic_tf.core.io.outputs import expand_path

_MANIFEST_FILE = ".wsuic-scenes.json"


def _build_polygon(radii: Sequence[float], rotation: float = 0.0) -> np.ndarray:
    """Corners [N, 2] as (x, y), at even angles clockwise from the top."""
    angles = 2 * np.pi * (np.arange(len(radii)) + rotation) / len(radii)
    return np.stack([np.sin(angles), -np.cos(angles)], axis=1) * np.array(radii)[:, None]


def _build_heart() -> np.ndarray:
    t = np.linspace(0, 2 * np.pi, 48, endpoint=False)
    height = 13 * np.cos(t) - 5 * np.cos(2 * t) - 2 * np.cos(3 * t) - np.cos(4 * t)
    return np.stack([16 * np.sin(t) ** 3, -height - 2], axis=1) / 16


def _build_cross() -> np.ndarray:
    arm = np.array([-0.42 - 0.95j, 0.42 - 0.95j, 0.42 - 0.42j])
    corners = np.concatenate([arm * 1j**quarter for quarter in range(4)])
    return np.stack([corners.real, corners.imag], axis=1)


class _ShapeStyle(NamedTuple):
    plural: str
    colour_name: str
    colour: tuple[int, int, int]
    outline: np.ndarray


_STYLES = {
    "circle": _ShapeStyle("circles", "red", (215, 45, 45), _build_polygon([0.92] * 40)),
    "square": _ShapeStyle(
        "squares", "blue", (45, 90, 215), _build_polygon([1.17] * 4, rotation=0.5)
    ),
    "triangle": _ShapeStyle(
        "triangles", "green", (45, 165, 70), _build_polygon([1.15] * 3) + np.array([0, 0.2])
    ),
    "star": _ShapeStyle("stars", "yellow", (240, 205, 35), _build_polygon([1.08, 0.62] * 5)),
    "diamond": _ShapeStyle("diamonds", "purple", (135, 60, 190), _build_polygon([1.05] * 4)),
    "heart": _ShapeStyle("hearts", "pink", (245, 115, 180), _build_heart()),
    "cross": _ShapeStyle("crosses", "orange", (240, 130, 25), _build_cross()),
    "hexagon": _ShapeStyle("hexagons", "teal", (25, 175, 180), _build_polygon([0.98] * 6)),
}
_CONTAINERS = ("circle", "square", "hexagon")
_OVERSAMPLING = 3

OBJECTS = tuple(_STYLES)
RELATIONS = ("above", "next to", "inside")
"""Each is invariant under a horizontal flip, so that augmentation preserves the labels."""

Triple = tuple[int, str, int]
"""Subject, relation and object; the integers index a scene's objects."""


@dataclasses.dataclass(frozen=True)
class Scene:
    image: np.ndarray
    """uint8 [S, S, 3]."""
    objects: tuple[str, ...]
    """The class of each instance."""
    masks: np.ndarray
    """bool [instances, S, S]: the visible pixels of each instance."""
    relations: tuple[Triple, ...]
    sentences: tuple[str, ...]
    """Five correct sentences, each of which mentions every object."""


@dataclasses.dataclass(frozen=True)
class SceneFiles:
    """The inputs of `prepare`, and the ground truth of each validation image by file name."""

    train: Path
    val: Path
    sentences: Path
    objects: Path
    relations: Path
    captions: Path
    val_captions: Path
    truth: dict[str, Scene]


class _Shape(NamedTuple):
    name: str
    centre: complex
    """x + iy, in image widths."""
    radius: float


def _sample_shapes(rng: np.random.Generator, count: int, layout: str) -> list[_Shape]:
    """Shapes around the origin, each placed beside an earlier one. They may collide."""
    names = [str(name) for name in rng.permutation(OBJECTS)]
    if layout == "nested":
        outer = _Shape(str(rng.choice(_CONTAINERS)), 0j, rng.uniform(0.29, 0.33))
        names.remove(outer.name)
        shapes = [outer, _Shape(names.pop(), 0j, rng.uniform(0.13, 0.15))]
    else:
        shapes = [_Shape(names.pop(), 0j, rng.uniform(0.16, 0.21))]
    while len(shapes) < count:
        anchor = shapes[rng.integers(len(shapes))]
        if layout == "same_class" and len(shapes) == 1:
            name, radius, distance = anchor.name, anchor.radius, 1.6 * anchor.radius
            degrees = 90 * rng.integers(4)
        else:
            name, radius = names.pop(), rng.uniform(0.15, 0.2)
            distance = (anchor.radius + radius) * rng.uniform(1.1, 1.4)
            degrees = 90 * rng.integers(4) + 45 * (rng.random() < 0.2)
        direction = np.exp(1j * math.radians(degrees + rng.uniform(-8, 8)))
        shapes.append(_Shape(name, complex(anchor.centre + distance * direction), radius))
    return shapes


def _compute_relations(shapes: Sequence[_Shape]) -> list[Triple] | None:
    """The relations that hold; None if shapes collide or a pair is a borderline case."""
    triples = []
    for (i, first), (j, second) in itertools.combinations(enumerate(shapes), 2):
        offset = second.centre - first.centre
        slope = math.degrees(math.atan2(abs(offset.imag), abs(offset.real)))
        if offset == 0:
            triples.append((j, "inside", i))
        elif first.name != second.name and abs(offset) < 1.08 * (first.radius + second.radius):
            return None
        elif slope < 12:
            triples.append((i, "next to", j))
        elif slope > 78:
            triples.append((i, "above", j) if offset.imag > 0 else (j, "above", i))
        elif not 33 < slope < 57:
            return None
    return triples


def _sample_layout(rng: np.random.Generator) -> tuple[list[_Shape], list[Triple]]:
    count = int(rng.choice([1, 2, 3], p=[0.15, 0.55, 0.3]))
    layout = str(rng.choice(["apart", "same_class", "nested"], p=[0.55, 0.25, 0.2]))
    while True:
        shapes = _sample_shapes(rng, count, layout if count > 1 else "apart")
        centres = np.array([[shape.centre.real, shape.centre.imag] for shape in shapes])
        radii = np.array([[shape.radius] for shape in shapes])
        low, high = -(centres - radii).min(axis=0), 1 - (centres + radii).max(axis=0)
        triples = _compute_relations(shapes)
        if triples is not None and (low < high).all():
            shift = complex(*rng.uniform(low, high))
            return [shape._replace(centre=shape.centre + shift) for shape in shapes], triples


def _render_shapes(
    rng: np.random.Generator, shapes: Sequence[_Shape], size: int
) -> tuple[np.ndarray, np.ndarray]:
    side = size * _OVERSAMPLING
    background = rng.uniform(195, 235) + rng.uniform(-8, 8, (2, 2, 3))
    canvas = Image.fromarray(background.astype(np.uint8)).resize(
        (side, side), Image.Resampling.BILINEAR
    )
    instance_map = Image.new("L", (side, side))
    for instance_id, shape in enumerate(shapes, start=1):
        style = _STYLES[shape.name]
        corners = (style.outline * shape.radius + [shape.centre.real, shape.centre.imag]) * side
        points = corners.ravel().tolist()
        colour = np.clip(style.colour + rng.uniform(-12, 12, 3), 0, 255).astype(int)
        fill, line = tuple(colour.tolist()), tuple((colour * 2 // 3).tolist())
        ImageDraw.Draw(canvas).polygon(points, fill, line, width=max(side // 100, 1))
        ImageDraw.Draw(instance_map).polygon(points, instance_id)
    instance_ids = np.asarray(instance_map.resize((size, size), Image.Resampling.NEAREST))
    masks = instance_ids == np.arange(1, len(shapes) + 1)[:, None, None]
    return np.asarray(canvas.reduce(_OVERSAMPLING)), masks


def _generate_sentence(
    rng: np.random.Generator, names: Sequence[str], triples: Sequence[Triple]
) -> str:
    coloured = rng.random() < 0.6

    def format_noun(name: str, count: int = 1) -> str:
        style = _STYLES[name]
        words = f"{style.colour_name} " * coloured + (name if count == 1 else style.plural)
        return f"{'two' if count == 2 else 'an' if words[0] in 'aeiou' else 'a'} {words}"

    counts = collections.Counter(names)
    usable_triples = [
        triple for triple in triples if counts[names[triple[0]]] == counts[names[triple[2]]]
    ]
    parts = []
    if usable_triples and rng.random() < 0.85:
        subject, relation, target = usable_triples[rng.integers(len(usable_triples))]
        if relation == "next to" and rng.random() < 0.5:
            subject, target = target, subject
        if names[subject] != names[target]:
            parts.append(f"{format_noun(names[subject])} {relation} {format_noun(names[target])}")
        else:
            relation_phrase = (
                "next to each other" if relation == "next to" else "one above the other"
            )
            parts.append(f"{format_noun(names[subject], 2)} {relation_phrase}")
        del counts[names[subject]], counts[names[target]]
    parts += [format_noun(str(name), counts[name]) for name in rng.permutation(list(counts))]
    prefix = rng.choice(["", "", "", "a picture of ", "a drawing of ", "we see "])
    return f"{prefix}{' and '.join(parts)}.".capitalize()


def draw_scene(seed: int | Sequence[int], size: int = 128) -> Scene:
    """One to three objects. The seed fixes the scene, and `size` only its resolution."""
    rng = np.random.default_rng(seed)
    shapes, triples = _sample_layout(rng)
    names = tuple(shape.name for shape in shapes)
    sentences = tuple(_generate_sentence(rng, names, triples) for _ in range(5))
    image, masks = _render_shapes(rng, shapes, size)
    return Scene(image, names, masks, tuple(triples), sentences)


def _write_csv(path: Path, column: str, rows: Iterable[tuple[str, str]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("image", column), *rows])


def _write_images(
    directory: Path, count: int, size: int, seed: Sequence[int]
) -> Iterable[tuple[str, Scene]]:
    directory.mkdir()
    for index in range(count):
        name, scene = f"{directory.name}-{index:05d}.png", draw_scene([*seed, index], size)
        Image.fromarray(scene.image).save(directory / name, compress_level=1)
        yield name, scene


def _write_training_files(
    directory: Path, count: int, described_count: int, size: int, seed: int
) -> None:
    objects, relations, captions, sentences = [], [], [], []
    for index, (name, scene) in enumerate(
        _write_images(directory / "train", count, size, [seed, 0])
    ):
        objects += [(name, label) for label in sorted(set(scene.objects))]
        # An empty label means that no relation is present; a missing row means unlabelled.
        labels = sorted({relation for _, relation, _ in scene.relations}) or [""]
        relations += [(name, label) for label in labels]
        if index < described_count:
            captions += [(name, sentence) for sentence in scene.sentences]
        rng = np.random.default_rng([seed, 2, index])
        shapes, triples = _sample_layout(rng)
        sentences += [_generate_sentence(rng, [s.name for s in shapes], triples) for _ in range(3)]
    _write_csv(directory / "objects.csv", "label", objects)
    _write_csv(directory / "relations.csv", "label", relations)
    _write_csv(directory / "captions.csv", "caption", captions)
    (directory / "sentences.txt").write_text("\n".join(sentences) + "\n", encoding="utf-8")


def _have_equal_pixels(first_path: Path, second_path: Path) -> bool:
    try:
        with Image.open(first_path) as first, Image.open(second_path) as second:
            return first.size == second.size and first.tobytes() == second.tobytes()
    except OSError:
        return False


def _install_files(source: Path, directory: Path) -> None:
    """Replaces the unmodified files of the previous data set; keeps every other file."""
    manifest_path = directory / _MANIFEST_FILE
    recorded = set(read_json(manifest_path)) if manifest_path.exists() else set()
    existing = owned_files.compute_checksums(directory, owned_files.list_files(directory))
    owned = {name for name, checksum in existing.items() if f"{checksum} {name}" in recorded}
    checksums = owned_files.compute_checksums(source, owned_files.list_files(source))
    # Without a manifest, an image is recognised by its pixels: PNG bytes vary with the encoder.
    unrecorded = (existing.keys() & checksums.keys()) - owned
    owned |= {name for name in unrecorded if _have_equal_pixels(source / name, directory / name)}
    owned_files.require_replaceable(directory, checksums, owned)
    owned_files.remove_files(directory, owned - checksums.keys())
    # Until the move completes, a file may have either its old or its new content.
    entries = {f"{checksum} {name}" for name, checksum in checksums.items()}
    write_json(manifest_path, sorted(entries | {f"{existing[name]} {name}" for name in owned}))
    owned_files.move_files(source, directory, checksums)


def write_scenes(
    directory: Path, train: int, val: int, described: int = 0, size: int = 128, seed: int = 0
) -> SceneFiles:
    """Writes a data set of `train` and `val` images into `directory`.

    Every training image has labels, and the first `described` have captions. The unpaired
    sentences describe other scenes, which are never rendered.
    """
    directory = expand_path(directory)
    with owned_files.create_staging_directory(directory) as staging_directory:
        _write_training_files(staging_directory, train, described, size, seed)
        truth = dict(_write_images(staging_directory / "val", val, size, [seed, 1]))
        references = [(name, text) for name, scene in truth.items() for text in scene.sentences]
        _write_csv(staging_directory / "val_captions.csv", "caption", references)
        _install_files(staging_directory, directory)
    for split in ("train", "val"):  # A split may have no images.
        (directory / split).mkdir(exist_ok=True)
    return SceneFiles(
        train=directory / "train",
        val=directory / "val",
        sentences=directory / "sentences.txt",
        objects=directory / "objects.csv",
        relations=directory / "relations.csv",
        captions=directory / "captions.csv",
        val_captions=directory / "val_captions.csv",
        truth=truth,
    )
