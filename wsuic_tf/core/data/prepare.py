"""Turns users' images, sentences, captions and labels into a data directory."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from wsuic_tf.core.data import data_directory, leakage, training_text
from wsuic_tf.core.data.dataset import Dataset
from wsuic_tf.core.data.image_index import ImageIndex
from wsuic_tf.core.data.image_tables import ImageTableWriter, StoredImages
from wsuic_tf.core.data.label_sets import LabelSet
from wsuic_tf.core.data.settings import PrepareConfig
from wsuic_tf.core.data.staged_tables import StagedTables
from wsuic_tf.core.data.summary import Summary
from wsuic_tf.core.data.temporary_records import TextStore
from wsuic_tf.core.data.training_text import ClassNames
from wsuic_tf.core.io.arrays import stack_padded
from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.examples import Row
from wsuic_tf.core.io.outputs import expand_path
from wsuic_tf.core.readers.image_files import escape_file_name
from wsuic_tf.core.readers.labels import LabelKind, read_labels, read_name_lists
from wsuic_tf.core.readers.records import validate_column_names
from wsuic_tf.core.readers.regions import find_region_files
from wsuic_tf.core.text import inflections
from wsuic_tf.core.text.tokenizer import TokenUnit, detect_token_unit
from wsuic_tf.core.text.vocabulary import Vocabulary

_LABEL_KINDS: tuple[LabelKind, ...] = ("objects", "relations")
_OPTIONS_REQUIRING_IMAGES = ("captions", "objects", "relations", "concept_images", "features")


def prepare(
    data_dir: Path | str,
    images: Path | str | None = None,
    sentences: Path | str | None = None,
    captions: Path | str | None = None,
    objects: Path | str | None = None,
    relations: Path | str | None = None,
    concept_images: Path | str | None = None,
    val_images: Path | str | None = None,
    val_captions: Path | str | None = None,
    features: Path | str | None = None,
    **options: Any,
) -> Dataset:
    """Writes `data_dir` atomically. `options` are the other fields of PrepareConfig.

    Without `images`, the train split is empty and `sentences` is the only training input.
    """
    config = _build_config(
        images=images,
        sentences=sentences,
        captions=captions,
        objects=objects,
        relations=relations,
        concept_images=concept_images,
        val_images=val_images,
        val_captions=val_captions,
        features=features,
        **options,
    )
    summary = Summary()
    with data_directory.stage_tables(expand_path(data_dir)) as tables:
        with TextStore.create(tables.directory) as store:
            _DatasetBuilder(config, tables, store, summary).write_tables()
        inputs = {name: escape_file_name(str(value)) for name, value in config if value is not None}
        data_directory.publish_tables(
            tables, {"inputs": inputs, "summary": dataclasses.asdict(summary)}
        )
    summary.write_log()
    log.info("Prepared %s", data_dir)
    return Dataset.open(data_dir)


def _build_config(**values: Any) -> PrepareConfig:
    if values["images"] == "":  # Typically an unset shell variable.
        raise UserError("--images is empty; give a path, or omit it to train on sentences alone.")
    try:
        config = PrepareConfig(**{key: value for key, value in values.items() if value != ""})
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        raise UserError(f"--{first_error['loc'][0]}: {first_error['msg']}.") from None
    for name, path in config.get_paths().items():
        if not path.exists():
            raise UserError(f"--{name}={path} does not exist; check the path.")
    if not config.images:
        _validate_text_only_config(config)
    if not config.sentences and not config.captions:
        raise UserError("There is no text to learn from; give --sentences or --captions.")
    if config.concept_images and not config.objects and not config.relations:
        raise UserError("--concept_images have no labels; give --objects too.")
    if config.language != "none":
        inflections.check_language(config.language)
    files = config.sentences, config.captions, config.val_captions, config.objects, config.relations
    validate_column_names(config.columns, files)
    return config


def _validate_text_only_config(config: PrepareConfig) -> None:
    for name in _OPTIONS_REQUIRING_IMAGES:
        if getattr(config, name):
            raise UserError(f"--{name} requires training images; give --images too.")
    if not config.sentences:
        raise UserError("There is no training input; give --sentences, or --images and --captions.")
    if config.val_captions and not config.val_images:
        raise UserError("--val_captions requires their images; give --val_images too.")


class _DatasetBuilder:
    """Reads every small file first, so that invalid input fails before the images are copied."""

    def __init__(
        self, config: PrepareConfig, tables: StagedTables, store: TextStore, summary: Summary
    ) -> None:
        self.config, self.tables, self.store, self.summary = config, tables, store, summary
        self.image_index = ImageIndex(config, store, summary)
        self.labels: dict[LabelKind, LabelSet] = {}
        self.classes: list[ClassNames] = []
        groups = read_name_lists(config.groups) if config.groups else []
        self._read_labels(
            "objects", config.objects, config.object_aliases, config.max_objects, groups
        )
        self._read_labels(
            "relations", config.relations, config.relation_aliases, config.max_relations, groups
        )

    def _read_labels(
        self,
        kind: LabelKind,
        path: Path | None,
        alias_file: Path | None,
        max_classes: int | None,
        groups: list[list[str]],
    ) -> None:
        if path is None:
            return
        rows = self.image_index.splits[self.config.labeled_split]
        aliases = read_name_lists(alias_file) if alias_file else []
        entries = (
            (self.image_index.aliases.resolve_key(key, path), names)
            for key, names in read_labels(
                path, kind, self.config.class_descriptions, columns=self.config.columns
            )
        )
        labels = LabelSet.build(
            path, entries, self.image_index.build_matcher(rows), aliases, max_classes
        )
        self.summary.add_note(
            labels.unmatched_count, f"Entries of {path.name} skipped for unknown images"
        )
        for key, index in labels.keys.items():
            self.image_index.record_ids(key, rows[index])
        by_row = {rows[index]: classes for index, classes in labels.classes.items()}
        self.labels[kind] = dataclasses.replace(labels, classes=by_row)
        self.classes.append(ClassNames(kind, labels.names, aliases, groups, self.config.language))

    def write_tables(self) -> None:
        self.store.unit = self._select_token_unit()
        coco_copies = leakage.find_coco_copies(self.image_index, self.config)
        self.image_index.exclude_rows(coco_copies, "Copies of held-out images, by coco_id,")
        stored = self._write_images()
        train = stored["train"]
        held_out = (
            self.image_index.get_held_out_rows()
            + self.image_index.unused_rows
            + train.duplicate_rows
        )
        offsets = leakage.select_training_sentences(
            self.image_index, self.store, train.rows, held_out, self.summary
        )
        offsets = training_text.filter_sentences(self.store, offsets, self.config, self.summary)
        captions = [
            offset for row in train.rows for offset in self.image_index.captions.get(row, ())
        ]
        if self.config.captions and not captions:
            raise UserError(
                f"Every image that {self.config.captions} describes is unreadable or held out for "
                "validation; give captions of training images."
            )
        vocabulary = training_text.build_vocabulary(
            self.store.read_texts(itertools.chain(offsets, captions)),
            self.store.unit,
            self.classes,
            self.store.read_texts(captions if self.image_index.has_corrections else ()),
            self.config,
            self.summary,
        )
        vocabulary.style = training_text.learn_style(self.store, [offsets, captions], vocabulary)
        self.tables.write_vocabulary(vocabulary)
        self._write_sentences(offsets, vocabulary)
        for name, images in stored.items():
            self._write_annotations(name, images, vocabulary)
        for names in self.classes:
            self._write_concepts(names, vocabulary, offsets, captions)

    def _select_token_unit(self) -> TokenUnit:
        if self.config.tokenize != "auto":
            return self.config.tokenize
        files = self.image_index.caption_files
        paths = filter(None, {self.config.sentences, self.config.captions})
        offsets = itertools.chain.from_iterable(files[path].iterate_offsets() for path in paths)
        return detect_token_unit(text.text for text in self.store.read_texts(offsets))

    def _write_images(self) -> dict[str, StoredImages]:
        image_index, summary = self.image_index, self.summary
        paths = [file.path for file in image_index.files]
        writer = ImageTableWriter(self.tables, paths, self._find_region_files(), summary)
        stored = {}
        for name, rows in image_index.splits.items():
            if not rows and name not in ("train", self.config.labeled_split):
                continue
            images = stored[name] = writer.write_split(name, rows)
            if not images.rows and (rows or self.config.images):
                cause = "all are held out for validation or test; keep those apart"
                if rows and not images.duplicate_rows:
                    cause = f"the last is {summary.skipped[-1]}"
                raise UserError(f"None of the {name} images can be used: {cause}.")
            copies = [image_index.files[row].name for row in images.duplicate_rows]
            summary.add_note(
                len(copies), f"Copies of held-out images left out of the {name} set", copies
            )
            summary.counts[f"{name} images"] = len(images.rows)
        summary.counts["skipped files"] = len(summary.skipped)
        return stored

    def _find_region_files(self) -> dict[int, Path] | None:
        if self.config.features is None:
            return None
        image_index = self.image_index
        rows = image_index.splits["train"] + image_index.get_held_out_rows()
        paths = find_region_files(
            self.config.features,
            [image_index.files[r] for r in rows],
            [image_index.ids[r] for r in rows],
        )
        return {rows[index]: path for index, path in paths.items()}

    def _write_sentences(self, offsets: Sequence[int], vocabulary: Vocabulary) -> None:
        share = self.config.max_unknown_share
        rows = training_text.encode_sentences(self.store.read_texts(offsets), vocabulary, share)
        count = self.tables.write_rows("sentences", rows, shard_rows=65536)
        if self.config.sentences and not count:
            raise UserError(training_text.NO_SENTENCES_MESSAGE.format(self.config.sentences))
        self.summary.add_note(
            len(offsets) - count, f"Sentences with over {share:.0%} rare words left out"
        )
        self.summary.counts["sentences"] = count

    def _write_annotations(self, name: str, images: StoredImages, vocabulary: Vocabulary) -> None:
        captions = {} if name == "concept" else self.image_index.captions
        labels = self.labels if name == self.config.labeled_split else {}

        def build_rows() -> Iterator[Row]:
            for row in images.rows:
                texts = list(self.store.read_texts(captions.get(row, ())))
                tokens = [training_text.encode_text(text, vocabulary) for text in texts]
                yield {
                    "file_name": self.image_index.files[row].name,
                    "image_id": self.image_index.ids[row],
                    "captions": [text.text for text in texts],
                    "tokens": stack_padded(tokens) if tokens else np.zeros((0, 0), np.int32),
                    **{
                        kind: self._encode_labels(kind, row if labels else None)
                        for kind in _LABEL_KINDS
                    },
                }

        self.tables.write_rows(f"{name}/annotations", build_rows())
        described = [index for index, row in enumerate(images.rows) if captions.get(row)]
        document: dict[str, Any] = {"digests": images.digests, "described": described}
        # The key is omitted otherwise, because the document is part of the fingerprint.
        if name == "train" and self.image_index.has_corrections:
            document["corrected"] = described
        if described:
            self.summary.counts[f"{name} images with captions"] = len(described)
            self.summary.counts[f"{name} captions"] = sum(
                len(captions.get(r, ())) for r in images.rows
            )
        for kind in _LABEL_KINDS:
            labeled_rows = labels[kind].classes if kind in labels else {}
            document[f"with_{kind}"] = [
                i for i, row in enumerate(images.rows) if row in labeled_rows
            ]
            if kind in labels:
                self.summary.counts[f"images labelled for {kind}"] = len(document[f"with_{kind}"])
                if not document[f"with_{kind}"]:
                    raise UserError(f"Every image that --{kind} labels is unreadable or held out.")
        self.tables.write_document(f"{name}/index.json", document)

    def _encode_labels(self, kind: LabelKind, row: int | None) -> np.ndarray:
        return (
            self.labels[kind].encode_multi_hot(row)
            if kind in self.labels
            else np.zeros(0, np.uint8)
        )

    def _write_concepts(
        self, names: ClassNames, vocabulary: Vocabulary, *offsets: Sequence[int]
    ) -> None:
        concepts, kind = names.build_concepts(vocabulary), names.kind
        texts = self.store.read_texts(itertools.chain(*offsets))
        rows = (training_text.encode_text(text, vocabulary) for text in texts)
        missing = training_text.find_unmentioned_classes(concepts, rows)
        if len(missing) == len(concepts):
            raise UserError(
                f"No class of {getattr(self.config, kind)} ({', '.join(missing[:3])}) occurs in "
                f"the sentences or captions; use their words, or give --{kind[:-1]}_aliases."
            )
        self.tables.write_document(f"{kind}.json", concepts.to_json())
        self.summary.missing_classes[kind] = missing
        self.summary.add_note(len(missing), f"Classes of {kind} that no sentence names", missing)
        self.summary.counts[f"{kind[:-1]} classes"] = len(concepts)
        self.summary.counts[f"{kind[:-1]} classes in the sentences"] = len(concepts) - len(missing)
