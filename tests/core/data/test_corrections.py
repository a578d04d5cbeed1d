"""`prepare --captions` on an edited output of `caption`."""

import csv
import json
import logging
import os
import shutil
from pathlib import Path

import openpyxl
import pytest

from tests.core.data.inputs import read_column, write_file, write_photo
from wsuic_tf.core.data.prepare import prepare
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.jobs.caption_options import CaptionOptions
from wsuic_tf.core.readers.caption_rows import compute_caption_checksum
from wsuic_tf.core.serving.image_inputs import compute_image_checksum
from wsuic_tf.core.serving.row_formats import create_row_format

pytestmark = pytest.mark.usefixtures("input_files")

CORRECTION = 'A "blue" harbour; boats, too.'
EXPECTED_CAPTIONS = [[], [CORRECTION], []]


def build_rows(captions=("=A dog, running.", "A chaparral.", None), directory="train"):
    paths = sorted(Path(directory).iterdir())
    return [
        {
            "path": os.path.abspath(path),
            "file_name": path.name,
            "caption": caption,
            "captions": caption and [caption, "Another candidate."],
            "model_version": CaptionOptions().format_model_version("0123456789abcdef"),
            "error": None if caption else "damaged image",
            "caption_checksum": compute_caption_checksum(caption),
            "image_checksum": compute_image_checksum(path),
        }
        for path, caption in zip(paths, captions, strict=True)
    ]


def build_edited_rows():
    rows = build_rows()
    rows[1]["caption"] = CORRECTION
    return rows


def write_output(name, rows, deleted_columns=()):
    row_format = create_row_format(Path(name))
    columns = [column for column in rows[0] if column not in deleted_columns]
    row_format.set_columns(columns)
    stored = (row_format.encode_row({c: row[c] for c in columns if c in row}) for row in rows)
    return write_file(
        name, row_format.format_header() + "".join(map(row_format.format_row, stored))
    )


def read_cells(name):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.jsonl"])
@pytest.mark.parametrize("deleted_columns", [(), ("path", "error"), ("file_name", "model_version")])
def test_only_edited_rows_become_captions(name, deleted_columns):
    file = write_output(name, build_edited_rows(), deleted_columns)
    dataset = prepare("data", "train", captions=file)
    train, counts = dataset.split("train"), dataset.manifest["summary"]["counts"]
    assert read_column(dataset, "train", "captions") == EXPECTED_CAPTIONS
    assert train.corrected.tolist() == train.described.tolist() == [1]
    assert (counts["rows with a correction"], counts["rows without a correction"]) == (1, 2)


@pytest.mark.parametrize("delimiter", [";", "\t", "xlsx"])
def test_spreadsheet_copy_gives_same_corrections(delimiter):
    header, *rows = read_cells(write_output("out.csv", build_edited_rows()))
    table = [[name.replace("_", " ").title() for name in header], *rows[::-1]]
    name = "saved.xlsx" if delimiter == "xlsx" else "saved.csv"
    if delimiter == "xlsx":
        workbook = openpyxl.Workbook()
        for cells in table:
            workbook.active.append(cells)
        workbook.save(name)
    else:
        with open(name, "w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows(cells[::-1] for cells in table)
    dataset = prepare("data", "train", captions=name)
    assert read_column(dataset, "train", "captions") == EXPECTED_CAPTIONS


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_added_confirmed_and_error_rows_count(name):
    rows = build_rows()
    rows[0]["caption_checksum"], rows[1]["caption"], rows[2]["caption"] = "", "", "A cat"
    rows.append({"file_name": "3.png", "caption": "A kitten"})
    dataset = prepare("data", "train", captions=write_output(name, rows))
    expected = [["=A dog, running."], [], ["A cat", "A kitten"]]
    assert read_column(dataset, "train", "captions") == expected
    assert dataset.split("train").corrected.tolist() == [0, 2]


def test_text_column_selects_user_column():
    fixes = ["", CORRECTION, ""]
    rows = [row | {"fix": fix} for row, fix in zip(build_rows(), fixes, strict=True)]
    dataset = prepare("data", "train", captions=write_output("out.csv", rows), text_column="fix")
    assert read_column(dataset, "train", "captions") == EXPECTED_CAPTIONS


@pytest.mark.parametrize(
    ("deleted_columns", "cause"),
    [
        ((), "no corrections: none of its 3 rows"),
        (("caption",), "no corrections"),
        (("caption_checksum", "model_version"), "caption_checksum column was deleted"),
        (("caption_checksum", "image_checksum"), "caption_checksum column was deleted"),
    ],
)
def test_file_without_detectable_edit_raises_user_error(deleted_columns, cause):
    rows = build_rows(["A dog.", 'A man\'s "hat" - red.', None])
    rows[1]["caption"] = " A  man’s “hat” – red. "
    with pytest.raises(UserError, match=cause):
        prepare("data", "train", captions=write_output("out.csv", rows, deleted_columns))


def test_path_distinguishes_images_with_one_name():
    write_photo("all/a/1.jpg", 10)
    write_photo("all/b/1.jpg", 11)
    rows = [row | {"caption": CORRECTION} for row in build_rows(["A dog."], "all/b")]
    file = write_output("out.csv", rows)
    assert prepare("data", "all", captions=file).split("train").corrected.tolist() == [1]
    with pytest.raises(UserError, match="describes none of the train images"):
        prepare("data", "all/a", captions=file)
    shutil.move("all/b", "moved")
    assert prepare("data", "moved", captions=file).split("train").corrected.tolist() == [0]


def test_corrected_words_are_kept_and_dropped_words_are_listed(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("wsuic"), "propagate", True)
    caplog.set_level(logging.INFO, "wsuic")
    sentences = write_file("s.txt", "a dog\na dog\na dog\nzebra okapi\nokapi cat cat cat")
    dataset = prepare(
        "data",
        "train",
        sentences,
        write_output("out.csv", build_edited_rows()),
        min_count=3,
        known_words=write_file("known.txt", "a\ndog\nokapi\nzebra"),
    )
    assert set(dataset.vocabulary.words[4:]) == {"a", "dog", "blue", "harbour", "boats", "too"}
    assert "dropped words: cat (3), okapi (2), zebra (1)" in caplog.text
    assert dataset.manifest["summary"]["counts"]["dropped words"] == 3


def test_ordinary_captions_are_not_corrections():
    file = write_file("c.csv", "image,caption,model_version\n2.jpg,A cat,v2\n")
    dataset = prepare("data", "train", captions=file)
    corrected = dataset.split("train").corrected
    assert (corrected.tolist(), corrected.dtype) == ([], "int64")
    index = json.loads(Path("data", dataset.manifest["tables"], "train/index.json").read_text())
    assert "corrected" not in index  # It would change the fingerprint.
