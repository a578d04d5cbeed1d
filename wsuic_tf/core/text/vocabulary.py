"""Words to token ids, and token ids back to readable text."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import regex

from wsuic_tf.core.io.errors import CorruptFileError
from wsuic_tf.core.io.files import write_text
from wsuic_tf.core.text.style import PLAIN_STYLE, TextStyle
from wsuic_tf.core.text.tokenizer import UNSPACED_SCRIPTS, TokenUnit, tokenize

PAD, START, END, UNKNOWN = range(4)
SPECIALS = ("<PAD>", "<S>", "</S>", "<UNK>")
"""Upper case, so they cannot collide with a token."""

_CLITICS = ("'s", "n't", "'re", "'ve", "'ll", "'d", "'m")
_PIECES = {
    **{clitic: clitic for clitic in _CLITICS},
    "-lrb-": " (",
    "-rrb-": ")",
    "-lsb-": " [",
    "-rsb-": "]",
    "-lcb-": " {",
    "-rcb-": "}",
}
_STARTS_UNSPACED = regex.compile(rf"(?!\p{{Nd}}){UNSPACED_SCRIPTS}")
_UNITS_BY_FIRST_LINE: dict[str, TokenUnit] = {
    SPECIALS[PAD]: "words",
    f"{SPECIALS[PAD]} unit=characters": "characters",
}


class Vocabulary:
    def __init__(
        self, words: Iterable[str], unit: TokenUnit = "words", style: TextStyle = PLAIN_STYLE
    ) -> None:
        """`words` excludes the special tokens, which take the first four ids."""
        self.unit: TokenUnit = unit
        self.style = style
        """Affects only `format_caption`. It has its own file, which `save` does not write."""
        self.words = [*SPECIALS, *words]
        self.ids = {word: token_id for token_id, word in enumerate(self.words)}
        self.pieces = [self._format_piece(word) for word in self.words]
        """Per id, its text with any leading space. Decoding concatenates these."""
        self.extra_space_pattern = rf"^ |({UNSPACED_SCRIPTS}) " if unit == "characters" else "^ ()"
        """Matches the leading spaces that concatenated pieces do not need. Replace each match by
        its group 1, with `regex.sub` or `tf.strings.regex_replace`."""

    def _format_piece(self, word: str) -> str:
        if word in SPECIALS:
            return ""
        if self.unit == "characters" and _STARTS_UNSPACED.match(word):
            return word
        return _PIECES.get(word, f" {word}")

    @classmethod
    def build(
        cls, sentences: Iterable[str], min_count: int = 1, unit: TokenUnit = "words"
    ) -> Vocabulary:
        counts = Counter(word for sentence in sentences for word in tokenize(sentence, unit))
        return cls.from_counts(counts, min_count, unit=unit)

    @classmethod
    def from_counts(
        cls,
        counts: Mapping[str, int],
        min_count: int = 1,
        keep: Collection[str] = (),
        unit: TokenUnit = "words",
    ) -> Vocabulary:
        """Sorts by descending count. `min_count` does not apply to the words in `keep`."""
        words = [word for word, count in counts.items() if count >= min_count or word in keep]
        return cls(sorted(words, key=lambda word: (-counts[word], word)), unit)

    @classmethod
    def load(cls, path: Path) -> Vocabulary:
        path = Path(path).expanduser()
        try:
            first_line, *lines = path.read_text(encoding="utf-8").split("\n")
        except UnicodeDecodeError as error:
            raise CorruptFileError(path, error) from error
        unit = _UNITS_BY_FIRST_LINE.get(first_line)
        if unit is None or tuple(lines[:UNKNOWN]) != SPECIALS[START:] or lines[-1]:
            raise CorruptFileError(path, "its special tokens or final newline are missing")
        return cls(lines[UNKNOWN:-1], unit)

    def save(self, path: Path) -> None:
        """Writes one token per line; the line index is the id. Line 0 also stores `unit`."""
        first_line = next(line for line, unit in _UNITS_BY_FIRST_LINE.items() if unit == self.unit)
        write_text(Path(path).expanduser(), "\n".join([first_line, *self.words[START:], ""]))

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, text: str) -> list[int]:
        """Token ids without START and END."""
        return self.encode_words(tokenize(text, self.unit))

    def encode_words(self, words: Iterable[str]) -> list[int]:
        return [self.ids.get(word, UNKNOWN) for word in words]

    def decode(self, ids: Iterable[int]) -> str:
        """The text up to the first END, in lower case and without punctuation."""
        return self._join_pieces(self.pieces[token_id] for token_id in _take_until_end(ids))

    def format_caption(self, ids: Iterable[int]) -> str:
        """The text up to the first END, cased and punctuated by `style`.

        It has the tokens of `decode`'s text, so it gets the same scores.
        """
        words = [self.words[token_id] for token_id in _take_until_end(ids) if token_id > UNKNOWN]
        if not words:
            return ""
        pieces = [self.format_first_piece(words[0])]
        for previous, word, following in zip(words, words[1:], [*words[2:], ""], strict=False):
            pieces.append(
                self.style.pieces_after.get(word, {}).get(previous)
                or self.style.pieces_before.get(word, {}).get(following)
                or self.get_styled_piece(word)
            )
        return self._join_pieces([*pieces, self.format_ending(words[-1])])

    def get_styled_piece(self, word: str) -> str:
        return self.style.pieces.get(word, self.pieces[self.ids[word]])

    def format_first_piece(self, word: str) -> str:
        """The piece of a caption's first word. One such as "iPhone" keeps its spelling."""
        piece = self.get_styled_piece(word).lstrip()
        if self.style.capitalizes_first and piece.islower():
            capitalized = piece[0].title() + piece[1:]
            return capitalized if self.has_same_tokens(capitalized, piece) else piece
        return piece

    def format_ending(self, last_word: str) -> str:
        """The final punctuation, unless it would join the word, as in the abbreviation "st."."""
        mark, piece = self.style.final_punctuation, self.get_styled_piece(last_word)
        is_separate = (
            mark and not piece.endswith(mark) and self.has_same_tokens(piece + mark, piece)
        )
        return mark if is_separate else ""

    def has_same_tokens(self, text: str, other_text: str) -> bool:
        return tokenize(text, self.unit) == tokenize(other_text, self.unit)

    def _join_pieces(self, pieces: Iterable[str]) -> str:
        return regex.sub(self.extra_space_pattern, r"\1", "".join(pieces))


def _take_until_end(ids: Iterable[int]) -> Iterable[int]:
    return itertools.takewhile(lambda token_id: token_id != END, ids)
