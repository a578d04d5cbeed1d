"""Captions, results and sentences in every supported format."""

import json
import subprocess
import sys

import pytest

from tests.core.readers.samples import (
    collect_captions,
    collect_sentences,
    encode_parquet,
    encode_tar,
    encode_workbook,
    write_file,
)
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.readers.captions import read_captions
from wsuic_tf.core.readers.columns import ColumnNames
from wsuic_tf.core.readers.json_files import read_json_objects
from wsuic_tf.core.readers.records import validate_column_names

A1, A2, B = "A dog, running", "Un café", "A cat"
CAPTIONS = {
    "token.txt": f"a.jpg#0\t{A1}\na.jpg#1\t{A2}\nb.jpg#0\t{B}\n",
    "spaces.token": f"a.jpg#0 {A1}\na.jpg#1 {A2}\nb.jpg#0 {B}\n",
    "flickr30k.csv": "image_name| comment_number| comment\n"
    f"a.jpg| 0| {A1}\na.jpg| 1   {A2}\nb.jpg| 0| {B}\n",
    "kaggle.txt": f'image,caption\na.jpg,"{A1}"\na.jpg,{A2}\nb.jpg,{B}',
    "unquoted.csv": f"image,caption\na.jpg,{A1}\na.jpg,{A2}\nb.jpg,{B}\n",
    "headerless.csv": f"a.jpg,{A1}\na.jpg,{A2}\nb.jpg,{B}\n",
    "excel.csv": f"\ufeffMy photos;;\r\n\r\nNr;Caption;File Name\r\n1;{A1};a.jpg\r\n;;\r\n"
    f"2;{A2};a.jpg\r\n3; {B} ;.\\b.jpg\r\n",
    "wide.csv": f'image,caption_1,caption_2\na.jpg,"{A1}",{A2}\nb.jpg,{B},\n',
    "frame.csv": f",filename,raw\n0,a.jpg,\"['{A1}', '{A2}']\"\n1,b.jpg,['{B}']\n",
    "break.csv": f'image,caption\na.jpg,"A dog,\nrunning"\na.jpg,{A2}\nb.jpg,{B}\n',
    "fenced.csv": f'```csv\nimage,caption\na.jpg,"{A1}"\na.jpg,{A2}\nb.jpg,{B}\n```\n',
    "metadata.jsonl": json.dumps({"file_name": "a.jpg", "text": [A1, A2]})
    + "\n\n"
    + json.dumps({"file_name": "b.jpg", "text": B}),
    "other.jsonl": json.dumps({"img": "a.jpg", "sentences": [A1, A2]})
    + json.dumps({"img": "b.jpg", "sentences": [B]}),
    "mapping.json": json.dumps({"a.jpg": [A1, A2], "b.jpg": B}),
    "coco.json": json.dumps(
        {
            "annotations": [
                {"id": 2, "image_id": number, "caption": text}
                for number, text in [(1, A1), (1.0, A2), ("2", B)]
            ],
            "images": [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}],
        }
    ),
}
PAIRS = [("a.jpg", A1), ("a.jpg", A2), ("b.jpg", B)]
RECORDS = [{"image": image, "caption": text} for image, text in PAIRS]
MEMBERS = {"a.txt": f"{A1}\n{A2}\n", "b.jpg": "", "a.jpg": "", "._a.jpg": "", "._a.txt": "fork"}
CAPTIONS |= {
    "language-tag.txt": "".join(f"{image}#enc#0 {text}\n" for image, text in PAIRS),
    "break.token": f'a.jpg#0\t"A dog,\nrunning"\na.jpg#1\t{A2}\nb.jpg#0\t{B}\n',
    "names.txt": "".join(f"{image} {text}\n" for image, text in PAIRS),
    "numpy.csv": f"image,caption\na.jpg,\"['{A1}'\n '{A2}']\"\nb.jpg,['{B}']\n",
    "repeated-name.csv": f'image,caption,caption\na.jpg,"{A1}",{A2}\nb.jpg,{B}\n',
    "data.json": {"dataset_type": "train", "version": 1, "data": RECORDS},
    "nested.json": {"a.jpg": {"caption": [A1, A2], "tags": "x"}, "b.jpg": {"caption": B}},
    "label-studio-min.json": [
        {"id": index, "captioning": f"/data/upload/7/3fa9c2d0-{image}", "caption": text}
        for index, (image, text) in enumerate(PAIRS)
    ],
    "label-studio.json": [
        {
            "id": 1,
            "annotations": [
                {"result": [{"value": {"text": [text]}}]},
                {"was_cancelled": True, "result": [{"value": {"text": ["A draft"]}}]},
            ],
            "data": {"image": f"/data/local-files/?d={image}"},
        }
        for image, text in PAIRS
    ],
    "table.parquet": encode_parquet(RECORDS),
    "images.parquet": encode_parquet(
        [
            {"image": {"bytes": b"\xff", "path": "a.jpg"}, "sentences": [{"raw": A1}, {"raw": A2}]},
            {"image": {"bytes": b"\xff", "path": "b.jpg"}, "sentences": [{"raw": B}]},
        ]
    ),
    "book.xlsx": encode_workbook(
        notes=[["Read me"]], data=[["My photos"], [], ["File name", "Caption"], *PAIRS]
    ),
    "shard.tar": encode_tar(MEMBERS | {"b.json": '{"caption": "Other"}', "b.txt": B}),
    "shard.tar.gz": encode_tar(MEMBERS | {"b.json": json.dumps({"caption": B})}, "w:gz"),
}


@pytest.mark.parametrize("name", CAPTIONS)
def test_every_format_gives_the_same_captions_and_sentences(tmp_path, name):
    path = write_file(tmp_path, name, CAPTIONS[name])
    assert collect_captions(path) == {"a.jpg": [A1, A2], "b.jpg": [B]}
    assert collect_sentences(path) == [A1, A2, B]


@pytest.mark.parametrize("header", ["", "id caption\n"])
@pytest.mark.parametrize("separator", " \t,")
@pytest.mark.parametrize("ids", [("139", "285"), ("1000268201_693b", "7_a"), ("1", "2")])
def test_id_caption_lines(tmp_path, ids, separator, header):
    lines = f"{ids[0]}{separator}{A1}\n{ids[1]}{separator}{B}\n"
    path = write_file(tmp_path, "a.txt", header.replace(" ", separator) + lines)
    assert collect_captions(path) == {ids[0]: [A1], ids[1]: [B]}
    assert collect_sentences(path) == [A1, B]


def test_directory_reads_sidecars_unless_it_has_metadata(tmp_path):
    for name in ("x/1.jpg", "y/1.JPG", "y/2.png"):
        write_file(tmp_path, name, "")
    write_file(tmp_path, "x/1.txt", f"{A1}\n\n{A2}\n")
    write_file(tmp_path, "y/1.JPG.txt", B)
    write_file(tmp_path, "y/2.caption", "A fish")
    assert collect_captions(tmp_path) == {
        "x/1.jpg": [A1, A2],
        "y/1.JPG": [B],
        "y/2.png": ["A fish"],
    }
    write_file(tmp_path, "y/metadata.jsonl", {"file_name": "2.png", "text": "A bird"})
    assert collect_captions(tmp_path) == {"y/2.png": ["A bird"]}


def test_directory_without_images_reads_shards_or_text_files(tmp_path):
    write_file(tmp_path, "1.txt", A1)
    write_file(tmp_path, "more/2.txt", A2)
    assert collect_sentences(tmp_path) == [A1, A2]
    write_file(tmp_path, "0.tar", encode_tar({"d/b.jpg": "", "d/b.txt": B}))
    assert collect_captions(tmp_path) == {"d/b.jpg": [B]}


@pytest.mark.parametrize(
    "content",
    [
        {"train": RECORDS[:1], "Validation": RECORDS[2:], "version": 1},
        {"train2014": {"a.jpg": [A1]}, "dev": {"b.jpg": B}},
        f"image;caption;Split\na.jpg;{A1}; Training set\nb.jpg;{B};EVAL\n",
        f"image;caption;subset\na.jpg;{A1};restval\nb.jpg;{B};valid\n",
    ],
)
def test_split_spellings_are_normalized(tmp_path, content):
    captions = read_captions(write_file(tmp_path, "a.txt", content))
    assert [(c.image.name, c.text, c.split) for c in captions] == [
        ("a.jpg", A1, "train"),
        ("b.jpg", B, "val"),
    ]


def test_rejected_captions_are_omitted_and_counted(tmp_path, caplog):
    flags = [{"is_rejected": True}, {"is_rejected": False}, {"is_precanned": True}]
    path = write_file(tmp_path, "a.json", [a | b for a, b in zip(RECORDS, flags, strict=True)])
    assert collect_captions(path) == {"a.jpg": [A2]}
    assert caplog.text.count("2 captions marked is_rejected or is_precanned") == 1


def test_unclosed_quote_in_token_file_is_text(tmp_path):
    content = 'a.jpg#0\t" A dog\nb.jpg#0\tA cat "\nc.jpg#0\t"Hi" he says\n'
    assert collect_sentences(write_file(tmp_path, "t.txt", content)) == [
        '" A dog',
        'A cat "',
        '"Hi" he says',
    ]


@pytest.mark.parametrize(
    ("content", "flag", "columns"),
    [
        ("Bild\tText DE\na.jpg\tA cat", "--text_column", ColumnNames(text="text_de")),
        ("image,text,description\na.jpg,x,A cat", "--text_column", ColumnNames(text="Description")),
        ("image,caption,reference\na.jpg,x,A cat", "--text_column", ColumnNames(text="reference")),
        ("a.jpg|0|A cat", "--text_column", ColumnNames(text="column3")),
        ("old,new,caption\nx.jpg,a.jpg,A cat", "--image_column", ColumnNames(image="new")),
        (
            '{"id": 1, "key": "a.jpg", "copy": "b.jpg", "text": "A cat"}',
            "--image_column",
            ColumnNames(image="key"),
        ),
    ],
)
def test_uncertain_column_is_rejected_until_selected(tmp_path, content, flag, columns):
    path = write_file(tmp_path, "a.csv", content)
    with pytest.raises(UserError, match=f"found '.*; select one with {flag}"):
        collect_captions(path)
    validate_column_names(columns, [path])
    assert collect_captions(path, columns=columns) == {"a.jpg": [B]}


def test_selected_column_must_be_in_one_file_only(tmp_path):
    first = write_file(tmp_path, "a.csv", "image,caption,german\na.jpg,A cat,Eine Katze")
    second = write_file(tmp_path, "b.json", RECORDS[2:])
    columns = ColumnNames(text="german")
    validate_column_names(columns, [first, None, second])
    assert collect_captions(first, columns=columns) == {"a.jpg": ["Eine Katze"]}
    assert collect_captions(second, columns=columns) == {"b.jpg": [B]}
    with pytest.raises(UserError, match=r"--results_column=germn .*'caption', 'german'"):
        validate_column_names(ColumnNames(text="germn"), [first, second], results=True)


@pytest.mark.parametrize(
    "header",
    ["reference,prediction", "caption,generated_text", "text,model_output", "reference,caption"],
)
def test_results_are_never_the_references(tmp_path, header):
    path = write_file(tmp_path, "a.csv", f"image,{header}\na.jpg,The truth,{B}")
    assert collect_captions(path, results=True) == {"a.jpg": [B]}


def test_results_without_a_recognised_column_are_rejected(tmp_path):
    path = write_file(tmp_path, "a.csv", f"image,reference,blip\na.jpg,The truth,{B}")
    with pytest.raises(UserError, match="'reference', 'blip'; select one with --results_column"):
        collect_captions(path, results=True)
    assert collect_captions(path, results=True, columns=ColumnNames(text="blip")) == {"a.jpg": [B]}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "no captions"),
        ("a.txt", "A dog runs\nA cat sits", "no image column"),
        ("a.csv", "image,caption\na.jpg,café".encode("cp1252"), "not UTF-8"),
        ("a.csv", "image,caption\na.jpg,dog".encode("utf-16-le"), "not UTF-8"),
        ("a.csv", "image,caption\n,dog", "the image of line 2 is empty"),
        ("a.csv", "image,caption\na.jpg,dog\nb.jpg;cat", "line 3.*one separator"),
        ("a.csv", "image,caption,by\na.jpg,a dog, big,me", "line 2.*double quotes"),
        ("a.csv", "a.jpg,A dog,A cat\nb.jpg,A bird", "line 1: more than two cells"),
        ("a.txt", "a.jpg 3\nb.jpg 7", "found 'column2'"),
        ("a.csv", "image,photographer\na.jpg,Ann", "found 'image', 'photographer'"),
        ("a.csv", "id,caption,annotator\n1,A dog,7", "--image_column"),
        ("a.csv", "image,caption,split\na.jpg,A dog,fold3", "unknown split 'fold3'"),
        ("a.tsv", 'image\tcaption\na.jpg\t"Stop\nb.jpg\tGo"', "line 2: a double quote"),
        ("a.csv", "a.jpg," + "x" * 200_000, "line 1: longer than the limit"),
        ("a.json", {"a.jpg": "dog " * 200_000}, "limit of 1,000 words"),
        ("a.json", {"a.jpg": "猫" * 200_000}, "20,000 characters"),
        ("a.json", '[{"image_id": 1, "caption": "dog"}, {"ima', "not valid JSON"),
        ("a.json", "[" * 100_000, "nests deeper"),
        ("a.json", '["' + "x" * 11_000_000 + '"]', "past the limit"),
        ("a.json", [{"image_id": 1, "bbox": []}], "entry 1: .*found 'image_id', 'bbox'"),
        ("a.json", {"name": "signs", "version": 1}, "found 'name', 'version'"),
        ("a.txt", r"{\rtf1\ansi A dog}", "RTF format"),
        ("a.DOCX", b"PK\3\4", "DOCX format"),
        ("a.parquet", "image,caption", "not valid Parquet"),
        ("a.xlsx", "image,caption", r"not valid \.xlsx"),
        ("a.xlsx", encode_workbook(train=PAIRS, val=PAIRS), r"sheets \['train', 'val'\]"),
        ("a.tar", "image,caption", "not valid tar"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_error_names_the_cause(tmp_path, name, content, cause):
    with pytest.raises(UserError, match=cause):
        list(read_captions(write_file(tmp_path, name, content)))


def test_brackets_in_strings_are_not_nesting(tmp_path):
    texts = ['\\"[{' * 30_000 + "x" * offset for offset in range(6)]  # At every chunk offset.
    path = write_file(tmp_path, "a.json", [{"text": text} for text in texts])
    assert [fields["text"] for fields in read_json_objects(path, "item")] == texts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", f"{A1}\r\n\r\n  {A2}\r\n"),
        ("a.txt", f"Sentence\n{A1}\n{A2}\n"),
        ("a.csv", f'"{A1}"\n{A2}\n'),
        ("a.csv", f"{A1},\n{A2},\n"),
        ("a.csv", f'Export\nyear,Sentence\n2020,"{A1}"\n2021,{A2}\n'),
        ("a.csv", f'id,text,source\n1,"{A1}",web\n2,{A2},book\n'),
        ("a.csv", f'text,note\n"{A1}"\n{A2},\n'),
        ("a.json", [A1, A2]),
        ("a.json", {"sentences": [A1, A2]}),
        ("a.jsonl", "\n".join(json.dumps({"text": text}) for text in (A1, A2))),
        ("a.xlsx", encode_workbook(data=[[A1], [A2]])),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_sentences_without_images(tmp_path, name, content):
    assert collect_sentences(write_file(tmp_path, name, content)) == [A1, A2]


@pytest.mark.parametrize(
    "lines",
    [
        [A1] * 10 + ["A cat, from cat.jpg"],
        ["2 dogs run", "3 men sit"],
        [A1, "A cat, sitting"],
        ['"Stop', B, 'go"'],
        ["A sign, text", "A dog", "A photo, caption, and a frame", "A cat"],
    ],
)
def test_prose_is_not_a_table(tmp_path, lines):
    assert collect_sentences(write_file(tmp_path, "a.txt", "\n".join(lines))) == lines


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.csv", f'id,content,source\n1,"{A1}",web\n2,{A2},book', "content"),
        ("a.csv", f'kind,content\ntext,"{A1}"\ntext,{A2}', "content"),
        ("a.csv", f',0\n0,"{A1}"\n1,{A2}', "0"),
        ("a.txt", f"1\t64\t{A1}\tHund\n2\t48\t{A2}\tKaffee", "column3"),
    ],
)
def test_table_rows_are_not_sentences(tmp_path, name, content, column):
    path = write_file(tmp_path, name, content)
    with pytest.raises(UserError, match=f"'{column}'.*--text_column"):
        collect_sentences(path)
    assert collect_sentences(path, columns=ColumnNames(text=column)) == [A1, A2]


def test_published_caption_files(shared_data):
    tokens = collect_captions(shared_data / "flickr8k" / "val.token.txt")
    assert len(tokens) == 1000 and {len(texts) for texts in tokens.values()} == {5}
    assert collect_captions(shared_data / "formats" / "flickr8k_kaggle" / "captions.txt") == tokens
    path = shared_data / "formats" / "karpathy" / "dataset_ucm.json"
    expected = [
        (image["filename"], " ".join(sentence["raw"].split()), image["split"])
        for image in json.loads(path.read_bytes())["images"]
        for sentence in image["sentences"]
    ]
    assert [(c.image.name, c.text, c.split) for c in read_captions(path)] == expected


def test_readers_do_not_import_heavy_libraries():
    code = "import sys, wsuic_tf.core.readers.labels as _;"
    code += "sys.exit(bool({'tensorflow', 'pyarrow', 'openpyxl'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
