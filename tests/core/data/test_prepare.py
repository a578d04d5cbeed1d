"""`prepare`, from users' files to tables."""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.core.data.inputs import (
    read_column,
    read_sentence_texts,
    read_tree,
    write_file,
    write_photo,
)
from wsuic_tf.core.data.dataset import Dataset
from wsuic_tf.core.data.prepare import prepare
from wsuic_tf.core.io.errors import UserError

pytestmark = pytest.mark.usefixtures("input_files")


def test_tables_stay_aligned_when_images_are_skipped():
    Path("train/0.jpg").write_bytes(Path("train/1.jpg").read_bytes()[:-200])
    Path("train/1a.png").write_bytes(Path("train/3.png").read_bytes()[:-200])
    write_file("train/1b.jpg", "")
    dataset = prepare(
        "data",
        "train",
        sentences="sentences.txt",
        captions=write_file(
            "c.csv", "0.jpg,Lost words\n2.jpg,A cat\n2.jpg,Un café\nx.jpg,Absent\n"
        ),
        objects="objects.csv",
        relations=write_file("r.csv", "image,relation\n3.png,running\n"),
        val_images="val",
        val_captions="val.csv",
    )
    train, summary = dataset.split("train"), dataset.manifest["summary"]
    names = ["1.jpg", "2.jpg", "3.png"]
    assert (
        read_column(dataset, "train", "file_name")
        == read_column(dataset, "train", "image_id")
        == names
    )
    assert [row["image"] for row in train.images] == [Path("train", n).read_bytes() for n in names]
    assert read_column(dataset, "train", "captions") == [[], ["A cat", "Un café"], []]
    assert dataset.vocabulary.decode(train.annotations[1]["tokens"][1]) == "un café"
    assert [multi_hot.tolist() for multi_hot in read_column(dataset, "train", "objects")] == [
        [1, 1],
        [0, 0],
        [0, 0],
    ]
    rows = train.described, train.with_objects, train.with_relations
    assert [indices.tolist() for indices in rows] == [[1], [0, 1], [2]]
    assert dataset.split("concept") is train and dataset.split("test") is None
    assert read_column(dataset, "val", "captions") == [["A secret giraffe"]]
    assert not {"secret", "lost", "absent"} & set(dataset.vocabulary.words)
    assert dataset.relations.find_mentions(
        dataset.sentences.read_batch([0, 1])["tokens"]
    ).tolist() == [
        [True],
        [False],
    ]
    skipped = [message.split(":")[0] for message in summary["skipped"]]
    assert skipped == ["train/0.jpg", "train/1a.png", "train/1b.jpg"]
    assert summary["missing_classes"] == {"objects": ["zebra"], "relations": []}
    assert "Captions skipped for images not in the train set: 1 (x.jpg)" in summary["notes"]


def test_val_captions_without_val_images_select_validation_set():
    dataset = prepare("data", "train", "sentences.txt", val_captions="val.csv")
    assert read_column(dataset, "val", "file_name") == ["1.jpg"]
    assert read_column(dataset, "train", "file_name") == ["2.jpg", "3.png"]


@pytest.mark.parametrize("flag", ["captions", "sentences"])
def test_karpathy_file_assigns_splits(flag):
    records = []
    for number, split in enumerate(["train", "restval", "val", "test"], 10):
        write_photo(f"coco/{number:012d}.jpg", number)
        records.append(
            {
                "filepath": "val2014",
                "filename": f"COCO_val2014_{number:012d}.jpg",
                "imgid": number - 10,
                "cocoid": number,
                "split": split,
                "sentences": [{"tokens": ["x"], "raw": split}],
            }
        )
    dataset = prepare("data", "coco", **{flag: write_file("k.json", {"images": records})})
    ids = [read_column(dataset, split, "image_id") for split in ("train", "val", "test")]
    assert ids == [[10, 11], [12], [13]]
    assert dataset.vocabulary.words[4:] == ["restval", "train"]
    assert read_column(dataset, "test", "captions") == [["test"]]
    assert len(dataset.split("train").described) == (2 if flag == "captions" else 0)


def test_concept_images_form_separate_split():
    write_photo("genome/VG_100K/7.jpg", 7)
    shutil.copy("val/1.jpg", "genome/8.jpg")
    labels = [{"image_id": n, "objects": [{"names": ["dogs"]}, {"name": "pooch"}]} for n in (7, 8)]
    dataset = prepare(
        "data",
        "train",
        "sentences.txt",
        objects=write_file("o.json", labels),
        concept_images="genome",
        val_images="val",
        object_aliases=write_file("aliases.txt", "dogs,pooch"),
    )
    assert read_column(dataset, "concept", "file_name") == ["VG_100K/7.jpg"]
    assert dataset.objects.names == ("dogs",)
    assert dataset.split("concept").with_objects.tolist() == [0]
    assert not len(dataset.split("train").with_objects)


def test_corpus_filters_select_sentences_and_vocabulary():
    corpus = ["a big red ball", "A big red ball!", "a big", "a big red dogs", "a big foo bar"]
    corpus += ["red ball xq xq", "a red big xq ball a red"]
    dataset = prepare(
        "data",
        "train",
        write_file("foreign.txt", "\n".join(corpus)),
        objects="objects.csv",
        deduplicate=True,
        min_sentence_length=4,
        min_count=2,
        max_unknown_share=0.15,
        known_words=write_file("glove.txt", "a 0.1\nbig 0.2\nred 0.3\nball 0.4\nfoo 0.5"),
    )
    assert read_sentence_texts(dataset) == [corpus[0], corpus[3], corpus[6]]
    assert set(dataset.vocabulary.words[4:]) == {"a", "big", "red", "ball", "dogs"}


@pytest.mark.parametrize("names", [("51", "52"), ("1", "2"), ("1.jpg", "2.jpg")])
def test_region_features_match_by_id_or_name(names):
    Path("features").mkdir()
    for count, name in enumerate(names, 2):
        np.savez(f"features/{name}.npz", feat=np.full((count, 4), count, np.float32))
    coco = {
        "images": [{"id": 50 + n, "file_name": f"{n}.jpg"} for n in (1, 2)],
        "annotations": [{"image_id": 50 + n, "caption": "A dog"} for n in (1, 2)],
    }
    dataset = prepare("data", "train", captions=write_file("c.json", coco), features="features")
    assert read_column(dataset, "train", "image_id") == [51, 52]
    grids = [row["grid"] for row in dataset.split("train").regions]
    assert [grid.tolist() for grid in grids] == [[[2] * 4] * 2, [[3] * 4] * 3]
    assert grids[0].dtype == np.float16
    assert dataset.manifest["summary"]["skipped"] == ["train/3.png: no file in --features"]


def test_every_sample_image_is_kept_and_decodes(shared_data):
    directory = shared_data / "image-formats"
    train = prepare("data", directory, "sentences.txt").split("train")
    assert len(train) == sum(p.suffix in (".jpg", ".png", ".webp") for p in directory.rglob("*"))
    for row in train.images:
        assert tf.io.decode_jpeg(row["image"], channels=3).shape[2] == 3  # It also decodes PNG.


def test_coco_annotations_match_published_files(shared_data):
    directory = shared_data / "coco200"
    instances = json.loads((directory / "instances.json").read_bytes())
    selected = instances["images"][:5]
    path_list = write_file(
        "some.txt", "\n".join(str(directory / "images" / i["file_name"]) for i in selected)
    )
    dataset = prepare(
        "data",
        path_list,
        captions=directory / "captions.json",
        objects=directory / "instances.json",
    )
    names = {category["id"]: category["name"] for category in instances["categories"]}
    for image, row in zip(selected, dataset.split("train").annotations, strict=True):
        expected = {
            names[a["category_id"]]
            for a in instances["annotations"]
            if a["image_id"] == image["id"]
        }
        assert {dataset.objects.names[n] for n in np.flatnonzero(row["objects"])} == expected
        assert row["image_id"] == image["id"] and len(row["captions"]) >= 5


@pytest.mark.parametrize(
    ("flags", "content", "cause"),
    [
        ({"sentences": "absent.txt"}, "", "absent.txt does not exist"),
        ({"sentences": None}, "", "--sentences or --captions"),
        ({"sentences": "f.csv"}, "\n ...\n", "holds no words"),
        ({"sentences": "f.csv"}, "word " * 1001, "limit of 1,000 words"),
        ({"objects": "f.csv"}, "x.jpg,dog", "labels none of the images"),
        ({"objects": "f.csv"}, "1.jpg,okapi", r"No class of f.csv \(okapi\)"),
        ({"objects": "f.csv"}, "image,label\n1.jpg,", "no label"),
        ({"captions": "f.csv"}, "x.jpg,A dog", "describes none of the train images"),
        ({"val_images": "train"}, "", "all are held out"),
        ({"features": "val"}, "", "no features for these images"),
        ({"text_column": "absent"}, "", "--text_column=absent"),
        ({"tokenize": "bytes"}, "", "--tokenize"),
        ({"min_count": 0}, "", "--min_count"),
        ({"min_count": 99}, "", "lower --min_count"),
        ({"colour": 1}, "", "--colour"),
        ({"language": "klingon"}, "", "no dictionary"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_invalid_input_raises_user_error_and_writes_nothing(flags, content, cause):
    write_file("f.csv", content)
    before = read_tree(".")
    with pytest.raises(UserError, match=cause) as raised:
        prepare("new/data", "train", **{"sentences": "sentences.txt"} | flags)
    assert "\n" not in str(raised.value)
    assert read_tree(".") == before


def test_column_flags_select_unknown_columns():
    table = write_file("t.csv", "before,after,body,topic,kinds\n1.jpg,2.jpg,A dog,Pets,dog\n")
    columns = {"image_column": "after", "text_column": "body", "label_column": "kinds"}
    dataset = prepare("data", "train", table, captions=table, objects=table, **columns)
    assert read_column(dataset, "train", "captions") == [[], ["A dog"], []]
    assert read_sentence_texts(dataset) == ["A dog"]
    assert dataset.objects.names == ("dog",)
    assert dataset.split("train").with_objects.tolist() == [1]


@pytest.mark.parametrize(
    ("text", "option", "unit", "tokens"),
    [
        ("小狗在跑。", "auto", "characters", ["小", "狗", "在", "跑"]),
        ("小狗 在 跑", "auto", "words", ["小狗", "在", "跑"]),
        ("小狗 在 跑", "characters", "characters", ["小", "狗", "在", "跑"]),
        ("小狗在跑", "words", "words", ["小狗在跑"]),
    ],
)
def test_token_unit_is_stored_in_vocabulary(text, option, unit, tokens):
    dataset = prepare("data", "train", write_file("zh.txt", text), tokenize=option)
    assert dataset.vocabulary.unit == unit
    assert [dataset.vocabulary.words[i] for i in dataset.sentences[0]["tokens"]] == tokens


def test_tar_shard_gives_same_content_as_directory():
    write_file("train/2.txt", "A dog")
    with tarfile.open("shard.tar", "w") as archive:
        archive.add("train", ".")
    from_shard = prepare("a", "shard.tar", captions="shard.tar")
    assert read_column(from_shard, "train", "captions") == [[], ["A dog"], []]
    assert from_shard.fingerprint == prepare("b", "train", captions="train").fingerprint


def test_home_directory_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    prepare("~/data", "~/train", "~/sentences.txt")
    assert len(Dataset.open("~/data").split("train")) == 3
    assert not Path("~").exists()


@pytest.mark.parametrize("validation", [{}, {"val_images": "val", "val_captions": "val.csv"}])
def test_sentences_without_images_give_empty_train_split(validation):
    sentences = write_file("s.txt", "A secret giraffe\nTwo dogs run.")
    prepare("data", sentences=sentences, **validation)
    dataset = prepare("data", sentences=sentences, **validation)
    train = dataset.split("train")
    assert len(train) == len(train.images) == len(train.annotations) == len(train.described) == 0
    assert read_sentence_texts(dataset) == ["A secret giraffe", "Two dogs run."][bool(validation) :]
    assert len(dataset.split("val") or ()) == bool(validation)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"sentences": None}, "give --sentences, or --images"),
        ({"images": ""}, "--images is empty"),
        ({"captions": "val.csv"}, "--captions requires training images"),
        ({"objects": "objects.csv"}, "--objects requires training images"),
        ({"val_captions": "val.csv"}, "give --val_images"),
    ],
)
def test_missing_images_raise_user_error(flags, cause):
    with pytest.raises(UserError, match=cause):
        prepare("data", **{"sentences": "sentences.txt"} | flags)


@pytest.mark.parametrize(
    ("header", "rows"),
    [("Satz", ["ein Hund rennt", "zwei Katzen schlafen"]), ("My lines", ["A dog.", "A cat."])],
)
def test_unknown_single_column_header_requires_text_column(header, rows):
    file = write_file("s.csv", "\n".join([header, *rows]))
    with pytest.raises(UserError, match=f"found '{header}'; select one with --text_column"):
        prepare("data", sentences=file)
    assert read_sentence_texts(prepare("data", sentences=file, text_column=header)) == rows
    rows = ["two dogs", "a man rides a bike", "a cat on a mat"]
    assert read_sentence_texts(prepare("data", sentences=write_file(file, "\n".join(rows)))) == rows


def test_prepare_does_not_import_tensorflow():
    Path("train/damaged.jpg").write_bytes(Path("train/1.jpg").read_bytes()[:-200])
    write_photo("train/4.webp", 4)
    prepare("data", sentences="sentences.txt")  # Replacing it also computes a format-1 fingerprint.
    code = "import sys; from wsuic_tf.scripts import main; main.run_wsuic(); print(*sys.modules)"
    flags = "--data_dir=data --images=train --sentences=sentences.txt --objects=objects.csv"
    command = [sys.executable, "-c", code, "prepare", *flags.split(), "--val_images=val"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert {"tensorflow", "keras"}.isdisjoint(process.stdout.split())
    assert "Skipped train/damaged.jpg: damaged image" in process.stderr
    assert len(Dataset.open("data").split("train")) == 4
