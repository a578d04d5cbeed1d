"""What `prepare` found. It is logged, and stored in the manifest for the report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from wsuic_tf.core.io.console import log
from wsuic_tf.core.readers.image_files import escape_file_name

_MAX_LOGGED_FILES = 20
_MAX_LISTED_WORDS = 20


@dataclass
class Summary:
    counts: dict[str, int] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    """Each file that could not be used, as "path: reason"."""
    missing_classes: dict[str, list[str]] = field(default_factory=dict)
    """Under "objects" and "relations", the classes that no training text names."""
    notes: list[str] = field(default_factory=list)
    """What was excluded, with the reason and the count."""
    dropped_words: list[tuple[str, int]] = field(default_factory=list)
    """The most frequent words that are not in the vocabulary, with their counts."""

    def add_note(self, count: int, description: str, examples: Sequence[object] = ()) -> None:
        if count:
            listing = ", ".join(map(str, examples[:5])) + (", ..." if len(examples) > 5 else "")
            self.notes.append(f"{description}: {count:,}" + (f" ({listing})" if listing else ""))

    def add_skipped_file(self, message: str) -> None:
        self.skipped.append(escape_file_name(message))

    def record_dropped_words(self, word_counts: Counter[str]) -> None:
        if word_counts:
            self.counts["dropped words"] = len(word_counts)
            self.dropped_words = word_counts.most_common(_MAX_LISTED_WORDS)

    def write_log(self) -> None:
        for message in self.skipped[:_MAX_LOGGED_FILES]:
            log.warning("Skipped %s", message)
        if len(self.skipped) > _MAX_LOGGED_FILES:
            log.warning("manifest.json names all %d skipped files.", len(self.skipped))
        for note in self.notes:
            log.warning("%s", note)
        width = max(map(len, self.counts))
        for name, count in self.counts.items():
            log.info("%s  %s", name.ljust(width), f"{count:,}".rjust(9))
        if self.dropped_words:
            listing = ", ".join(f"{word} ({count:,})" for word, count in self.dropped_words)
            log.info("Most frequent dropped words: %s", listing)
