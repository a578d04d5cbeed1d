"""Finds held-out data among the training inputs: copies by COCO id, and corpus sentences."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from wsuic_tf.core.data.caption_files import HELD_OUT_SPLITS
from wsuic_tf.core.data.image_index import ImageIndex
from wsuic_tf.core.data.settings import PrepareConfig
from wsuic_tf.core.data.summary import Summary
from wsuic_tf.core.data.temporary_records import TextStore, create_offset_array
from wsuic_tf.core.readers.image_names import infer_image_id
from wsuic_tf.core.readers.visual_genome import IMAGE_DATA_FILE, read_coco_ids

_MIN_STOCK_IMAGES, _MIN_STOCK_IMAGES_IF_FORMULAIC = 3, 2
"""A stock sentence describes at least this many images."""
_FORMULAIC_SHARE = 0.25
"""Captions are formulaic if held-out images share more than this fraction with each other."""


def find_coco_copies(index: ImageIndex, config: PrepareConfig) -> set[int]:
    """Returns the rows whose Visual Genome `coco_id` is that of a held-out image."""
    held_out_ids = {index.ids[row] for row in index.get_held_out_rows() + index.unused_rows}
    held_out_ids.update(
        infer_image_id(key.name or "") if key.id is None else key.id
        for file in index.caption_files.values()
        for key, split in file.splits.items()
        if split in HELD_OUT_SPLITS
    )
    coco_ids = dict(index.coco_ids)
    directories = [path.parent for path in (config.objects, config.relations) if path]
    if config.concept_images:
        directories += [config.concept_images, config.concept_images.absolute().parent]
    for path in {(directory / IMAGE_DATA_FILE).resolve() for directory in directories}:
        if path.is_file():
            ids_by_key = read_coco_ids(path)
            rows = index.match_keys(ids_by_key, index.splits[config.labeled_split], path)
            coco_ids |= {row: ids_by_key[key] for key, row in rows.items()}
    return {row for row, coco_id in coco_ids.items() if coco_id in held_out_ids}


def select_training_sentences(
    index: ImageIndex,
    store: TextStore,
    training_rows: Sequence[int],
    held_out_rows: Sequence[int],
    summary: Summary,
) -> Sequence[int]:
    """Returns the offsets of the corpus sentences that were not written for a held-out image."""
    corpus, selected, unattributed = index.corpus, create_offset_array(), create_offset_array()
    if not corpus:
        return selected
    held_out, training = index.build_matcher(held_out_rows), index.build_matcher(training_rows)
    for key, offsets in corpus.offsets.items():
        if corpus.splits.get(key) in HELD_OUT_SPLITS:
            continue
        rows = [held_out_rows[position] for position in held_out.find_rows(key)]
        if not rows or training.count_shared_parts(key) > held_out.count_shared_parts(key):
            selected.extend(offsets)
            if key not in corpus.splits and not training.find_rows(key):
                unattributed.extend(offsets)
        elif training.find_rows(key) and training.count_shared_parts(
            key
        ) == held_out.count_shared_parts(key):
            # The name matches an image on each side, so only the text can decide.
            references = (offset for row in rows for offset in index.captions.get(row, ()))
            excluded = set(_read_normalized(store, references))
            texts = zip(offsets, _read_normalized(store, offsets), strict=True)
            selected.extend(offset for offset, text in texts if text not in excluded)
    excluded_count = sum(1 for _ in corpus.iterate_offsets()) - len(selected)
    summary.add_note(excluded_count, "Sentences left out as those of held-out images")
    leaked = _find_leaked_sentences(store, unattributed, _group_held_out_captions(index))
    summary.add_note(len(leaked), "Sentences left out as copies of held-out captions")
    return create_offset_array(offset for offset in selected if offset not in leaked)


def _read_normalized(store: TextStore, offsets: Iterable[int]) -> Iterator[str]:
    return (" ".join(text.tokens) for text in store.read_texts(offsets))


def _group_held_out_captions(index: ImageIndex) -> list[Sequence[int]]:
    """Returns the offsets of the captions of each held-out image, even one without a file."""
    rows = index.get_held_out_rows() + index.unused_rows
    groups: list[Sequence[int]] = [index.captions[row] for row in rows if row in index.captions]
    attached = set(itertools.chain.from_iterable(groups))
    for file in index.caption_files.values():
        groups += [[offset] for offset in file.held_out_offsets]
        groups += [
            offsets
            for key, offsets in file.offsets.items()
            if file.splits.get(key) in HELD_OUT_SPLITS and offsets[0] not in attached
        ]
    return groups


def _find_leaked_sentences(
    store: TextStore, offsets: Sequence[int], caption_groups: Iterable[Sequence[int]]
) -> set[int]:
    """Returns the `offsets` whose tokens equal a held-out caption that is no stock sentence."""
    caption_counts, image_counts = Counter[str](), Counter[str]()
    for group in caption_groups:
        captions = list(_read_normalized(store, group))
        caption_counts.update(captions)
        image_counts.update(set(captions))
    if not caption_counts:
        return set()
    texts = zip(offsets, _read_normalized(store, offsets), strict=True)
    matches = {offset: text for offset, text in texts if text in caption_counts}
    # Occurrences beyond those in the held-out captions were written for other images.
    other_image_counts = Counter(matches.values()) - caption_counts
    shared_count = sum(count for count in image_counts.values() if count > 1)
    is_formulaic = shared_count > _FORMULAIC_SHARE * image_counts.total()
    min_images = _MIN_STOCK_IMAGES_IF_FORMULAIC if is_formulaic else _MIN_STOCK_IMAGES
    return {
        offset
        for offset, text in matches.items()
        if image_counts[text] + other_image_counts[text] < min_images
    }
