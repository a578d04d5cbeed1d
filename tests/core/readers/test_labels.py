"""Image-level labels in every supported format."""

import json
from pathlib import Path

import pytest

from tests.core.readers.samples import collect_labels, encode_parquet, encode_workbook, write_file
from wsuic_tf.core.data.label_sets import LabelSet
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.readers.columns import ColumnNames
from wsuic_tf.core.readers.image_names import ImageKey, ImageMatcher
from wsuic_tf.core.readers.labels import read_labels, read_name_lists
from wsuic_tf.core.readers.visual_genome import read_coco_ids

LABELS = {
    "rows.csv": "image,label\na.jpg,dog\na.jpg,Traffic Light\nb.jpg,\n",
    "cell.csv": 'Labels\nFile,Tags\na.jpg,"dog; traffic_light"\nb.jpg,none\n',
    "headerless.csv": "a.jpg,dog,traffic light\nb.jpg\nb.jpg,\n",
    "list.tsv": "image\tobjects\na.jpg\t['dog', 'traffic light']\nb.jpg\t[]\n",
    "class-columns.csv": "image;dog;traffic light;cat\na.jpg;1;1;0\nb.jpg;0;;0\n",
    "exponents.csv": "image,dog,traffic light\na.jpg,1.00E+00,yes\nb.jpg,0.00E+00,-1\n",
    "mapping.json": '{"a.jpg": ["dog", "traffic light"], "b.jpg": []}',
    "instances.json": json.dumps(
        {
            "images": [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}],
            "annotations": [{"image_id": 1, "category_id": n} for n in (18, 10, 18)],
            "categories": [{"id": 18, "name": "dog"}, {"id": 10, "name": "traffic light"}],
        }
    ),
    "probability.csv": "image;label;probability\na.jpg;dog;0,98\na.jpg;traffic light;50%\n"
    "a.jpg;cat;0.01\nb.jpg;cat;0\n",
    "class-fields.json": {"a.jpg": {"dog": 1, "traffic light": True, "cat": 0}, "b.jpg": {}},
    "detections.jsonl": '{"image": "a.jpg", "objects": [{"name": "dog"}, {"label": "cat", '
    '"score": 0.1}, {"category": "traffic light"}]}\n{"image": "b.jpg", "objects": []}',
    "label-studio.json": [
        {"data": {"image": image}, "annotations": [{"result": [{"value": value}]}]}
        for image, value in [
            ("a.jpg", {"choices": ["Dog"]}),
            ("a.jpg", {"x": 1, "y": 2, "rectanglelabels": ["Traffic light"]}),
            ("b.jpg", {"choices": []}),
        ]
    ]
    + [{"data": {"image": "unannotated.jpg"}, "annotations": []}],
    "table.parquet": encode_parquet(
        [{"image": "a.jpg", "tags": ["dog", "traffic light"]}, {"image": "b.jpg", "tags": []}]
    ),
    "book.xlsx": encode_workbook(
        data=[["image", "dog", "traffic light"], ["a.jpg", 1, True], ["b.jpg", 0]]
    ),
}


@pytest.mark.parametrize("name", LABELS)
def test_every_format_gives_the_same_labels(tmp_path, name):
    labels = collect_labels(write_file(tmp_path, name, LABELS[name]))
    assert labels == {"a.jpg": {"dog", "traffic light"}, "b.jpg": set()}


def test_classes_may_be_named_like_other_columns(tmp_path):
    path = write_file(tmp_path, "a.csv", "image,image_id,picture,set,split\na.jpg,1,1,1,val\n")
    assert collect_labels(path) == {"a.jpg": {"picture", "set"}}


def test_unknown_label_column_is_rejected_until_selected(tmp_path):
    path = write_file(tmp_path, "a.csv", "image,animal\na.jpg,dog\n")
    with pytest.raises(UserError, match="'image', 'animal'; select one with --label_column"):
        collect_labels(path)
    assert collect_labels(path, columns=ColumnNames(label="animal")) == {"a.jpg": {"dog"}}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("image,label,score\na.jpg,dog,3", "line 2: score is '3'"),
        ("image,dog,cat\n,kg,kg\na.jpg,1,0", "line 2.*'dog' is not a class column"),
        ("image,label\n,dog", "the image of line 2 is empty"),
        ("a.jpg,dog,0.01\nb.jpg,cat,0.9", "--label_column"),
        ({"a.jpg": {"dog": 0.3, "cat": 7}}, "found 'dog', 'cat'"),
    ],
)
def test_error_names_the_cause(tmp_path, content, cause):
    with pytest.raises(UserError, match=cause):
        collect_labels(write_file(tmp_path, "a.txt", content))


@pytest.mark.parametrize(
    ("class_file", "classes"),
    [
        ("labels/classes.txt", "dog\non\n"),
        ("data.yaml", "nc: 2\nnames: [dog, on]"),
        ("data.yaml", "names:\n  1: on\n  0: dog"),
    ],
)
def test_yolo_directory(tmp_path, class_file, classes):
    write_file(tmp_path, "labels/train/a.txt", "")
    write_file(tmp_path, "labels/train/b.txt", "1 0.5 0.5 0.2 0.3\n0 .1 .1 .2 .2 .3 1e-2\n")
    with pytest.raises(UserError, match="without class names"):
        collect_labels(tmp_path / "labels")
    write_file(tmp_path, class_file, classes)
    assert collect_labels(tmp_path / "labels") == {"train/a": set(), "train/b": {"dog", "on"}}
    assert list(collect_labels(tmp_path)) == ["images/train/a", "images/train/b"]
    write_file(tmp_path, "labels/train/c.txt", "2 0.5 0.5 0.2 0.3")
    with pytest.raises(UserError, match=r"c\.txt: .* class index below 2"):
        collect_labels(tmp_path)


def test_visual_genome_coco_ids(tmp_path):
    images = [{"image_id": 1, "coco_id": None}, {"image_id": 2, "coco_id": 139}]
    assert read_coco_ids(write_file(tmp_path, "image_data.json", images)) == {
        ImageKey(None, 2): 139
    }
    path = write_file(tmp_path, "objects.json", [image | {"objects": []} for image in images])
    assert [image.coco_id for image, _ in read_labels(path, "objects")] == [None, 139]


def test_open_images(tmp_path, shared_data):
    path = write_file(
        tmp_path,
        "labels.csv",
        "ImageID,Source,LabelName,Confidence\n00a1,verification,/m/015qff,1\n"
        "00a1,verification,/m/015p6,0\n00b2,verification,/m/015p6,0\n",
    )
    for descriptions in (shared_data / "formats" / "openimages").glob("*.csv"):
        assert collect_labels(path, "objects", descriptions) == {
            "00a1": {"traffic light"},
            "00b2": set(),
        }
    with pytest.raises(UserError, match="--class_descriptions"):
        collect_labels(path)


def test_visual_genome(tmp_path, shared_data):
    directory = shared_data / "formats" / "visual_genome"
    record = json.loads((directory / "relationships2.json").read_text())
    path = write_file(tmp_path, "relationships.json", json.dumps([record]))
    pairs = record["relationships"]
    assert collect_labels(path, "relations") == {"2": {pair["predicate"].lower() for pair in pairs}}
    assert {"backpack", "man", "road"} <= collect_labels(path)["2"]
    assert "walk sign" in collect_labels(directory / "attributes2.json")["2"]
    assert ["near", "next to"] in read_name_lists(directory / "predicate_alias.txt")


def test_aliases_merge_before_the_most_frequent_classes_are_kept():
    rows = [["bike"], ["bike", "bicycle"], ["bicycle"], ["bike", "dog"], ["dog", "cat"], ["cat"]]
    rows += [["dog"]]
    keys = [ImageKey(f"{number}.jpg") for number in range(len(rows))]
    entries = [*zip(keys, rows, strict=True), *[(ImageKey("other.jpg"), ["cat"])] * 9]
    labels = LabelSet.build(
        Path("f"), entries, ImageMatcher(keys), [["bicycle", "bike"]], max_classes=2
    )
    assert (labels.names, labels.unmatched_count) == (["bike", "dog"], 9)
    multi_hot = [labels.encode_multi_hot(row).tolist() for row in range(6)]
    assert multi_hot == [[1, 0], [1, 0], [1, 0], [1, 1], [0, 1], [0, 0]]
    assert 5 in labels.classes
