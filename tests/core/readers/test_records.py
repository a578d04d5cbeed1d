"""Seeded properties of the record reader: a table reads back equal or is rejected."""

import csv
import io
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.core.readers.samples import encode_parquet, encode_workbook, write_file
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.readers.captions import read_captions
from wsuic_tf.core.readers.labels import read_labels
from wsuic_tf.core.readers.sentences import read_sentences

SEEDED = settings(max_examples=120, derandomize=True, deadline=None, database=None)

IMAGES = st.sampled_from(["a.jpg", "d/b c.PNG", "猫,1.jpg", "7.jpeg"])
FRAGMENTS = [*"a é\"',;|\t\n#कि猫1", "A dog", "text", "image", ", "]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=8).map("".join).filter(str.strip)
LABELS = st.sampled_from(["dog", "traffic light", "café", "猫", "picture", "text"])


def encode_delimited(draw, header, rows):
    output = io.StringIO()
    writer = csv.writer(
        output,
        delimiter=draw(st.sampled_from(",;\t|")),
        quoting=draw(st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])),
        lineterminator="\r\n",
    )
    titles = draw(st.sampled_from([[], [["My photos"], []]]))
    padding = draw(st.sampled_from([[], [""]]))
    has_header = len(header) > 2 or draw(st.booleans())
    writer.writerows([*row, *padding] for row in [*titles, *[header] * has_header, *rows])
    return draw(st.sampled_from(["", "\ufeff"])) + output.getvalue(), has_header


@st.composite
def draw_table(draw, value_names, values):
    """Returns a file name, its content, its (image, value) pairs, and whether it has a header."""
    pairs = draw(st.lists(st.tuples(IMAGES, values), min_size=1, max_size=6))
    header = [draw(st.sampled_from(["image", "File Name", "image_id", "PATH"])), draw(value_names)]
    header += draw(st.sampled_from([[], ["year"]]))
    order = draw(st.permutations(range(len(header))))
    header, *rows = ([row[i] for i in order] for row in [header, *[(*p, "2020") for p in pairs]])
    records = [dict(zip(header, row, strict=True)) for row in rows]
    suffix = draw(
        st.sampled_from(
            ["csv", "csv", "csv", "tsv", "txt", "txt", "json", "jsonl", "parquet", "xlsx"]
        )
    )
    if suffix in ("csv", "tsv", "txt"):
        content, has_header = encode_delimited(draw, header, rows)
        return f"table.{suffix}", content, pairs, has_header
    encode = {
        "json": lambda: records,
        "jsonl": lambda: "\n".join(map(json.dumps, records)),
        "parquet": lambda: encode_parquet(records),
        "xlsx": lambda: encode_workbook(data=[header, *rows]),
    }[suffix]
    return f"table.{suffix}", encode(), pairs, True


def read_or_reject(read, path):
    try:
        return list(read(path))
    except UserError as error:
        assert str(path) in str(error) and "\n" not in str(error)
        return None


@SEEDED
@given(draw_table(st.sampled_from(["caption", "Text", "sentence", "DESCRIPTION"]), TEXTS))
def test_captions_read_back_equal_or_are_rejected(tmp_path_factory, table):
    name, content, pairs, has_header = table
    path = write_file(tmp_path_factory.getbasetemp(), name, content)
    captions = read_or_reject(read_captions, path)
    assert captions == read_or_reject(read_sentences, path)
    if captions is None:  # A cell with both a tab and a line break resembles merged rows.
        assert not has_header or any({"\t", "\n"} <= set(text) for _, text in pairs)
    else:
        expected = [(image, " ".join(text.split())) for image, text in pairs]
        assert [(caption.image.name, caption.text) for caption in captions] == expected


@settings(SEEDED, max_examples=60)
@given(draw_table(st.sampled_from(["label", "Tags", "class"]), LABELS))
def test_labels_read_back_equal_or_are_rejected(tmp_path_factory, table):
    name, content, pairs, has_header = table
    path = write_file(tmp_path_factory.getbasetemp(), name, content)
    entries = read_or_reject(lambda path: read_labels(path, "objects"), path)
    if has_header or entries is not None:
        assert [(image.name, *labels) for image, labels in entries] == pairs


KEYS = [
    "images",
    "annotations",
    "categories",
    "image_id",
    "caption",
    "objects",
    "id",
    "data",
    "train",
    "split",
    "result",
]
JSON_VALUES = st.recursive(
    st.none() | st.integers(0, 3) | st.sampled_from(["", "a.jpg", "dog", '\\"[']),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=8,
)
TABLE_FRAGMENTS = st.sampled_from(
    [*',;|\t\n" [{', "a.jpg", "#0", "image", "caption", "label", "score", "1"]
)


@SEEDED
@given(st.binary(max_size=20) | st.lists(TABLE_FRAGMENTS).map("".join) | JSON_VALUES)
def test_any_file_is_read_or_rejected_in_one_line(tmp_path_factory, content):
    path = write_file(tmp_path_factory.getbasetemp(), "anything.csv", content)
    for read in (read_captions, read_sentences, lambda path: read_labels(path, "objects")):
        read_or_reject(read, path)
