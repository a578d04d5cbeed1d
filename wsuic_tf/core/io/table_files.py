"""Lists the files that `prepare` writes into a tables directory, in any format."""

import re
from pathlib import Path

TEXT_STYLE_FILE = "text_style.json"
_TABLE_FILE = re.compile(
    r"vocabulary\.txt|text_style\.json|(objects|relations|(train|val|test|concept)/index)\.json"
    r"|(sentences|(train|val|test|concept)/(images|annotations|regions))/\d{5}\.(tfrecord|index\.\w+)"
)


def list_table_files(directory: Path) -> list[str]:
    """Returns sorted relative paths. Files that a user put there are not included."""
    names = (path.relative_to(directory).as_posix() for path in directory.rglob("*"))
    return sorted(filter(_TABLE_FILE.fullmatch, names))
