"""Scores captions against references, as the COCO evaluation does.

Usage: wsuic evaluate --results=captions.json --references=FILE [--output=scores.json]
"""

from absl import flags

from wsuic_tf.scripts import command_line

_RESULTS = command_line.define_required(
    "results", "The captions to score: COCO results JSON, as `caption --output` writes."
)
_REFERENCES = command_line.define_required(
    "references", "The reference captions, in any format that `prepare --captions` reads."
)
_METRICS = flags.DEFINE_list(
    "metrics",
    "bleu,rouge,cider",
    "Any of bleu, rouge, cider, chair (needs --objects), meteor and spice (need Java).",
)
_OUTPUT = flags.DEFINE_string(
    "output", None, "A JSON file for the scores, on pycocoevalcap's keys and scale."
)
_PER_IMAGE = flags.DEFINE_string(
    "per_image", None, "A .csv or .json file for each image's caption and scores."
)
_COMPARE = flags.DEFINE_string(
    "compare", None, "A second results file. Adds the difference, with a 95% bootstrap interval."
)
_COMMON_IMAGES = flags.DEFINE_bool(
    "common_images", False, "If the files cover different images, score those that all have."
)
_OBJECTS = flags.DEFINE_string(
    "objects", None, "For chair: each image's labels, in any format that `prepare --objects` reads."
)
_GROUPS = flags.DEFINE_string(
    "groups", None, "For chair: on each line, a class and then the words that name it."
)
_RESULTS_COLUMN = flags.DEFINE_string(
    "results_column", None, "The column or key of the caption in --results and --compare."
)
_IMAGE_COLUMN = flags.DEFINE_string(
    "image_column", None, "The column or key of the image, in each file that has it."
)
_TEXT_COLUMN = flags.DEFINE_string(
    "text_column", None, "The column or key of the captions in --references."
)
_LABEL_COLUMN = flags.DEFINE_string(
    "label_column", None, "The column or key of the labels in --objects."
)
_TOKENIZE = flags.DEFINE_enum(
    "tokenize",
    "auto",
    ["auto", "words", "characters"],
    "The token unit; auto is characters for Chinese, Japanese or Thai without spaces.",
)
_OVERWRITE = command_line.define_overwrite()


def main(arguments: list[str]) -> None:
    command_line.reject_positional_arguments(arguments)
    from wsuic_tf.core.metrics.evaluation import evaluate

    evaluation = evaluate(
        _RESULTS.value,
        _REFERENCES.value,
        metrics=_METRICS.value,
        output=_OUTPUT.value,
        per_image=_PER_IMAGE.value,
        compare=_COMPARE.value,
        common_images=_COMMON_IMAGES.value,
        objects=_OBJECTS.value,
        groups=_GROUPS.value,
        results_column=_RESULTS_COLUMN.value,
        image_column=_IMAGE_COLUMN.value,
        text_column=_TEXT_COLUMN.value,
        label_column=_LABEL_COLUMN.value,
        tokenize=_TOKENIZE.value,
        overwrite=_OVERWRITE.value,
    )
    print(evaluation)


if __name__ == "__main__":
    command_line.run_script(main)
