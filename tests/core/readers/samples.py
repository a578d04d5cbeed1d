"""Writes sample files and reads them back as plain values."""

import io
import json
import tarfile

import openpyxl
import pyarrow as pa
from pyarrow import parquet

from wsuic_tf.core.readers.captions import read_captions
from wsuic_tf.core.readers.labels import read_labels
from wsuic_tf.core.readers.sentences import read_sentences


def write_file(directory, name, content):
    """Writes bytes or text as they are, and any other value as JSON."""
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content if isinstance(content, str | bytes) else json.dumps(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def encode_workbook(**sheets):
    workbook, output = openpyxl.Workbook(write_only=True), io.BytesIO()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(output)
    return output.getvalue()


def encode_parquet(records):
    output = io.BytesIO()
    parquet.write_table(pa.Table.from_pylist(records), output)
    return output.getvalue()


def encode_tar(members, mode="w"):
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode=mode) as archive:
        for name, text in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return output.getvalue()


def collect_captions(path, **options):
    captions = {}
    for image, text, _ in read_captions(path, **options):
        if text:
            captions.setdefault(str(image), []).append(text)
    return captions


def collect_sentences(path, **options):
    return [caption.text for caption in read_sentences(path, **options) if caption.text]


def collect_labels(path, kind="objects", descriptions=None, **options):
    labels = {}
    for image, names in read_labels(path, kind, descriptions, **options):
        labels.setdefault(str(image), set()).update(names)
    return labels
