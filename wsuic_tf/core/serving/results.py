"""The COCO results file that `caption --output` writes: a JSON list with one result per line."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from wsuic_tf.core.serving.rows import PREDICTION_FIELDS

_FIRST_KEYS = ["image_id", "file_name", "caption"]
_KEYS = {*_FIRST_KEYS, *PREDICTION_FIELDS, "embedding"}
_MAX_LINE_LENGTH = 1_000_000


class ResultsWriter:
    """Streams results to a file. `finish` must follow at least one `write_result`."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self.result_count = 0

    def write_result(self, result: Mapping[str, Any]) -> None:
        separator = ",\n" if self.result_count else "[\n"
        self._file.write(separator + json.dumps(result, ensure_ascii=False))
        self.result_count += 1

    def finish(self) -> None:
        self._file.write("\n]\n")


def is_results_file(path: Path) -> bool:
    """Whether `path` has exactly the layout of `ResultsWriter`, with one caption per image.

    Reference captions use the same keys, so parsing as COCO results would not be enough.
    """
    file_names: set[str] = set()
    with path.open(encoding="utf-8") as file:
        lines = iter(functools.partial(file.readline, _MAX_LINE_LENGTH), "")
        if next(lines, None) != "[\n":
            return False
        for line in lines:
            if line == "]\n":
                return next(lines, None) is None
            text = line.removesuffix("\n").removesuffix(",")
            result = json.loads(text)
            if (
                not isinstance(result, dict)
                or list(result)[:3] != _FIRST_KEYS
                or result.keys() - _KEYS
            ):
                return False
            file_name = str(result["file_name"])
            if file_name in file_names or text != json.dumps(result, ensure_ascii=False):
                return False
            file_names.add(file_name)
    return False
