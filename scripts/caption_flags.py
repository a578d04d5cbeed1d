"""The flags that control captions, which `caption` and `export` share."""

from collections.abc import Callable
from typing import Any

from absl import flags


def define_caption_flags() -> Callable[[], dict[str, Any]]:
    """Returns a function that gives the parsed values, as the keywords of `CaptionOptions`."""
    holders: list[flags.FlagHolder[Any]] = [
        flags.DEFINE_integer("beam_size", None, "1 is greedy; by default the model's own."),
        flags.DEFINE_integer(
            "num_captions",
            None,
            "Also give this many distinct captions, best first. The beam widens to hold them.",
        ),
        flags.DEFINE_integer(
            "max_length",
            None,
            "The most words in a caption; characters, for a model that is tokenised by character.",
        ),
        flags.DEFINE_string(
            "banned_words",
            None,
            "Comma-separated words or phrases that no caption may hold, in any letter case.",
        ),
        flags.DEFINE_bool(
            "raw_text", False, "Give the tokens in lower case, without the corpus's punctuation."
        ),
    ]
    return lambda: {holder.name: holder.value for holder in holders}
