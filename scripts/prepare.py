"""Turns images, sentences, captions and labels into a data directory for `train`.

Usage: wsuic prepare --data_dir=D --images=DIR [--sentences=F] [--captions=F] [--objects=F]
                     [--relations=F] [--val_images=DIR --val_captions=F]
       wsuic prepare --data_dir=D --sentences=F [--val_images=DIR --val_captions=F]

A text file of image paths or a tar shard is accepted wherever a directory of images is.
If --captions is a CSV or JSON Lines file that `caption` wrote, only its edited rows are read.
"""

from typing import Any

from absl import flags

from wsuic_tf.scripts import command_line

flags.DEFINE_string("data_dir", None, "The directory to write: new, empty, or prepared before.")
_OPTIONS = [
    flags.DEFINE_string("images", None, "The training images. Optional with --sentences."),
    flags.DEFINE_string("sentences", None, "One sentence a line, or a caption file to unpair."),
    flags.DEFINE_string("captions", None, "Captions of some or all of the training images."),
    flags.DEFINE_string("objects", None, "Image-level object labels."),
    flags.DEFINE_string("relations", None, "Image-level relation labels."),
    flags.DEFINE_string("concept_images", None, "The images that are labelled, if not --images."),
    flags.DEFINE_string("val_images", None, "Validation images; nothing trains on them."),
    flags.DEFINE_string("val_captions", None, "Their reference captions."),
    flags.DEFINE_string("features", None, "A directory of region features, one .npz per image."),
    flags.DEFINE_string("image_column", None, "The column that names the image."),
    flags.DEFINE_string("text_column", None, "The column that holds the caption or sentence."),
    flags.DEFINE_string("label_column", None, "The column that holds the labels."),
    flags.DEFINE_string("tokenize", None, "The token unit: auto (default), words or characters."),
    flags.DEFINE_string("class_descriptions", None, "OpenImages' file of class ids and names."),
    flags.DEFINE_string("object_aliases", None, "On each line, names of one object."),
    flags.DEFINE_string("relation_aliases", None, "On each line, names of one relation."),
    flags.DEFINE_string("groups", None, "On each line, a general name and then its members."),
    flags.DEFINE_integer("max_objects", None, "Keep only the most frequent object classes."),
    flags.DEFINE_integer("max_relations", None, "Keep only the most frequent relation classes."),
    flags.DEFINE_string("language", None, "For inflections of labels: en (default), de, ru, none."),
    flags.DEFINE_integer("min_count", None, "Rarer words are unknown. Default: 1 to 4, by size."),
    flags.DEFINE_boolean("deduplicate", None, "Keep each sentence once."),
    flags.DEFINE_integer("min_sentence_length", None, "Drop sentences with fewer words."),
    flags.DEFINE_float("max_unknown_share", None, "Drop sentences with more unknown words, 0..1."),
    flags.DEFINE_string("known_words", None, "Allow only the words that start this file's lines."),
]


def main(arguments: list[str]) -> None:
    command_line.reject_positional_arguments(arguments)
    command_line.require_flags("data_dir")
    from wsuic_tf.core.data.prepare import prepare

    options: dict[str, Any] = {flag.name: flag.value for flag in _OPTIONS if flag.value is not None}
    prepare(flags.FLAGS.data_dir, **options)


if __name__ == "__main__":
    command_line.run_script(main)
