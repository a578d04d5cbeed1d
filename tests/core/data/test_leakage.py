"""Held-out images and captions do not reach training."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.core.data.inputs import (
    create_photo,
    read_column,
    read_sentence_texts,
    write_file,
    write_photo,
)
from wsuic_tf.core.data.duplicates import (
    MAX_HAMMING_DISTANCE,
    DuplicateIndex,
    Signature,
    compute_signatures,
)
from wsuic_tf.core.data.prepare import prepare
from wsuic_tf.core.pixels.normalization import normalize_image
from wsuic_tf.demo.synthetic_dataset import draw_scene

pytestmark = pytest.mark.usefixtures("input_files")


def test_validation_copies_and_their_sentences_are_excluded():
    shutil.copy("val/1.jpg", "train/copy.jpg")
    data = Path("val/1.jpg").read_bytes()
    Path("train/tagged.jpg").write_bytes(data[:2] + b"\xff\xfe\x00\x04hi" + data[2:])
    corpus = "train/1.jpg,A dog\nval/1.jpg,Leak\ncopy.jpg,Leak\n1.jpg,A secret giraffe\nz.jpg,A cat"
    dataset = prepare(
        "data", "train", write_file("c.csv", corpus), val_images="val", val_captions="val.csv"
    )
    assert read_column(dataset, "train", "file_name") == ["1.jpg", "2.jpg", "3.png"]
    assert read_sentence_texts(dataset) == ["A dog", "A cat"]
    assert "left out of the train set: 2 (copy.jpg, tagged.jpg)" in str(dataset.manifest)


def test_validation_caption_is_not_attached_to_training_image_of_same_name():
    captions = write_file("c.csv", "val/1.jpg,A giraffe\n2.jpg,A dog")
    dataset = prepare("data", "train", captions=captions, val_images="val")
    assert read_column(dataset, "train", "captions") == [[], ["A dog"], []]
    assert read_column(dataset, "val", "captions") == [[]]


def test_altered_copies_of_validation_images_are_excluded():
    photo, exif = create_photo(50, (301, 203)), Image.Exif()
    exif[0x0112] = 6
    photo.save("val/photo.jpg", exif=exif)
    upright = photo.transpose(Image.Transpose.ROTATE_270)
    upright.resize((67, 100)).save("train/small.jpg")
    upright.save("train/compressed.jpg", quality=20)
    upright.save("train/lossless.png")
    upright.resize((224, 224)).save("train/square.webp")
    photo.save("train/without_exif.jpg")
    Image.merge("RGB", upright.split()[::-1]).save("train/recoloured.jpg")
    dataset = prepare("data", "train", "sentences.txt", val_images="val")
    expected = ["1.jpg", "2.jpg", "3.png", "recoloured.jpg"]
    assert read_column(dataset, "train", "file_name") == expected
    assert "Copies of held-out images left out of the train set: 5" in str(dataset.manifest)


@pytest.mark.parametrize("size", [64, 128])
def test_distinct_drawings_and_solid_colours_are_not_duplicates(size):
    def create_signatures(split, count):
        images = [draw_scene([0, split, index], size).image for index in range(count)]
        images += [Image.new("RGB", (size, size), (10 * i + 5 * split, 90, 90)) for i in range(20)]
        return [compute_signatures(normalize_image(image)) for image in images]

    index, val = DuplicateIndex(), create_signatures(1, 100)
    for signatures in val:
        index.add_image(signatures)
    assert all(map(index.contains_copy, val))
    assert not any(map(index.contains_copy, create_signatures(0, 200)))


def test_index_returns_same_candidates_as_exhaustive_search():
    rng, index = np.random.default_rng(0), DuplicateIndex()
    query = Signature(0xDEADBEEF12345678, b"")
    masks = [sum(1 << int(bit) for bit in rng.permutation(64)[: i % 20]) for i in range(2000)]
    index.add_image(Signature(query.perceptual_hash ^ mask, b"") for mask in masks)
    actual = {
        found.perceptual_hash ^ query.perceptual_hash for found in index.find_candidates(query)
    }
    assert actual == {mask for mask in masks if mask.bit_count() <= MAX_HAMMING_DISTANCE}


@pytest.mark.parametrize("has_image_data", [True, False])
def test_visual_genome_copies_of_held_out_coco_images_are_excluded(has_image_data):
    records = []
    for coco_id, split in {10: "train", 11: "val", 12: "test"}.items():
        name = f"COCO_val2014_{coco_id:012d}.jpg"
        records += [{"filename": name, "cocoid": coco_id, "split": split, "sentences": ["A dog"]}]
        if split != "test":  # The id suffices, without the file.
            write_photo(f"coco/{name}", coco_id)
    images = [{"image_id": i, "coco_id": c} for i, c in enumerate([10, 11, 12, None], 9)]
    for image in images:
        write_photo(f"vg/images/{image['image_id']}.jpg", 100 + image["image_id"])
    if has_image_data:
        write_file("vg/image_data.json", images)
        images = [{"image_id": image["image_id"]} for image in images]
    objects = write_file("vg/objects.json", [i | {"objects": [{"name": "dog"}]} for i in images])
    corpus = write_file("dataset_coco.json", {"images": records})
    dataset = prepare("data", "coco", corpus, objects=objects, concept_images="vg/images")
    assert read_column(dataset, "concept", "file_name") == ["12.jpg", "9.jpg"]
    assert "by coco_id, left out of the concept set: 2" in str(dataset.manifest)


@pytest.mark.parametrize("template", ["{}\n", '{{"caption": "{}"}}\n'], ids=["txt", "jsonl"])
def test_validation_captions_are_removed_from_corpus_except_stock_sentences(template, request):
    for number in range(2, 5):
        write_photo(f"val/{number}.jpg", 10 + number)
    references = [
        f"{number}.jpg,Scene {number}{letter}" for number in range(1, 5) for letter in "abc"
    ]
    references += ["1.jpg,A secret giraffe", "1.jpg,A common view"]
    references += [f"{number}.jpg,This is a forest" for number in range(1, 4)]
    kept = ["A dog", "This is a forest", *["A common view"] * 3]
    lines = map(template.format, ["a SECRET giraffe.", "A secret giraffe", "Scene 2a", *kept])
    corpus = write_file(f"corpus.{request.node.callspec.id}", "".join(lines))
    val_captions = write_file("val.csv", "\n".join(references))
    dataset = prepare("data", "train", corpus, val_images="val", val_captions=val_captions)
    assert read_sentence_texts(dataset) == kept
    assert "giraffe" not in dataset.vocabulary.words
    assert "Sentences left out as copies of held-out captions: 3" in str(dataset.manifest)


def test_split_column_applies_to_sentences_without_images():
    corpus = write_file("c.csv", "text,split\nA cat,test\nA dog,train\nA bus,val\nA cow,\n")
    assert read_sentence_texts(prepare("data", "train", corpus)) == ["A dog", "A cow"]


def test_split_column_with_blank_training_rows_holds_out_the_rest():
    rows = "image,caption,split\n1.jpg,A dog,\n2.jpg,A cat,test\n2.jpg,A cow,train\n"
    dataset = prepare("data", "train", captions=write_file("c.csv", rows))
    assert read_column(dataset, "train", "file_name") == ["1.jpg", "3.png"]
    assert read_column(dataset, "test", "file_name") == ["2.jpg"]


def test_split_directories_are_held_out_with_their_captions():
    names = ["train/test/a.jpg", "Validation/b.jpg", "test/train/c.jpg"]
    for seed, name in enumerate(names):
        write_photo(f"photos/{name}", seed)
    captions = write_file("c.csv", "\n".join(f"{name},Photo {name[-5]}" for name in names))
    dataset = prepare("data", "photos", captions=captions)
    for split, letter in zip(["train", "val", "test"], "abc", strict=True):
        assert read_column(dataset, split, "captions") == [[f"Photo {letter}"]]
    dataset = prepare("data", "photos", captions=captions, val_images="val")
    assert read_column(dataset, "train", "file_name") == names[:1]
    assert read_column(dataset, "val", "file_name") == ["1.jpg"]


@pytest.mark.parametrize(
    ("directory", "alias", "stated_directory"),
    [
        ("test", "latest", None),
        ("batch", "test", None),
        ("test", "latest", "test"),
        ("recent", "latest", "recent"),
        ("recent", "latest", "latest"),
    ],
)
def test_symlink_alias_of_held_out_directory_is_not_trained_on(directory, alias, stated_directory):
    write_photo("photos/old/a.jpg", 1)
    write_photo(f"photos/{directory}/b.jpg", 2)
    Path("photos", alias).symlink_to(directory)
    rows = "image,caption,split\nold/a.jpg,A dog,train\n"
    rows += f"{stated_directory}/b.jpg,A cat,test\n" if stated_directory else ""
    dataset = prepare("data", "photos", captions=write_file("c.csv", rows))
    assert read_column(dataset, "train", "file_name") == ["old/a.jpg"]
    assert read_column(dataset, "test", "file_name") == [f"{directory}/b.jpg"]
