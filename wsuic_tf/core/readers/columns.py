"""The column names that the readers recognise, and those that a user selects with flags.

Each constant is a tuple of regular expressions over normalised names, in order of precedence.
"""

import functools
import re
from dataclasses import dataclass

# The fields of formats that name no columns, such as sidecar files and JSON mappings.
IMAGE_FIELD, VALUE_FIELD = "(image)", "(value)"

IMAGE_COLUMNS = (
    *("filename", "(image|img|photo)(filename|name|file|path)", "filepath", "images?|img"),
    *("file|path|photo|picture", "(image|img|photo)id"),
)
AMBIGUOUS_IMAGE_COLUMNS = ("name", "id", "(image)?url")
TEXT_COLUMNS = (
    *(r"caption\d*", r"(captions|captiontext|captionstr|imagecaption)\d*"),
    *(r"(sentences?|raw)\d*", r"(text|descriptions?|phrase)\d*"),
    *(r"(comment|alttext|alt|regions)\d*", "tokens"),
)
REFERENCE_COLUMNS = (r"references?\d*",)
RESULT_COLUMNS = (
    r".*(pred(ictions?|icted)?|generated|hypothesis|candidate|output)(caption|text)?",
)
_GENERIC_LABEL_COLUMNS = (
    r"(labels?|labelname|classname|categoryname|(rectangle|polygon|brush|ellipse)labels)\d*",
    *(r"(class(es)?|category|categories|choices?)\d*", r"(tags?|keywords?|concepts?)\d*"),
)
LABEL_COLUMNS = {
    # Visual Genome's attribute and relationship files name the objects too.
    "objects": (r"(objects?|objectname)\d*", *_GENERIC_LABEL_COLUMNS, "attributes|relationships"),
    "relations": (
        r"(relationshiplabel|relations?|relationships?|predicates?)\d*",
        *_GENERIC_LABEL_COLUMNS,
    ),
}
VALUE_COLUMNS = (
    *(*TEXT_COLUMNS, *REFERENCE_COLUMNS, *RESULT_COLUMNS),
    *(*LABEL_COLUMNS["objects"], *LABEL_COLUMNS["relations"]),
)
PRESENCE_COLUMNS = ("conf(idence)?|prob(ability)?|(is)?present|presence|exists|score",)
SPLIT_COLUMNS = ("split", "(data)?(sub)?set|partition|(data(set)?|image)split")
_SPLIT_SPELLINGS = {
    "train": "train(ing|val)?|restval",
    "val": "val(id(ation|ate)?)?|dev(el|elopment)?|eval(uation)?",
    "test": "test(ing|dev|std|[ab])?|holdout|heldout",
}


@dataclass(frozen=True)
class ColumnNames:
    """The values of --image_column, --text_column (or --results_column) and --label_column.

    A name applies to every file of a command, and a file that lacks it is read as if it were not
    given. A command therefore calls `records.validate_column_names` once, with all of its files,
    which rejects a name that none of them has.
    """

    image: str | None = None
    text: str | None = None
    label: str | None = None


AUTOMATIC_COLUMNS = ColumnNames()


def normalize_column_name(name: str) -> str:
    """Drops letter case, spaces and punctuation, so the result is also a literal pattern."""
    return re.sub(r"[\W_]+", "", name.casefold())


@functools.lru_cache(maxsize=1024)
def find_columns(names: tuple[str, ...], *patterns: str) -> tuple[str, ...]:
    """Returns the `names` that match the first of `patterns` that any of them matches."""
    for pattern in patterns:
        if found := [name for name in names if re.fullmatch(pattern, normalize_column_name(name))]:
            return tuple(found)
    return ()


def find_selected_columns(names: tuple[str, ...], *selected: str | None) -> tuple[str, ...]:
    """Returns the `names` that equal the value of a column flag."""
    return find_columns(names, *(normalize_column_name(name) for name in selected if name))


@functools.lru_cache(maxsize=1024)
def normalize_split(spelling: str) -> str | None:
    """Returns "train", "val" or "test" for a spelling such as "Validation set", else None."""
    for split, pattern in _SPLIT_SPELLINGS.items():
        if find_columns((spelling,), rf"({pattern})(set|data|split)?\d*"):
            return split
    return None
