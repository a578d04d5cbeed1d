"""Learns a corpus's `TextStyle` by majority vote."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from wsuic_tf.core.text.style import TextStyle
from wsuic_tf.core.text.treebank import normalize_unicode
from wsuic_tf.core.text.vocabulary import UNKNOWN, Vocabulary

type TokenizedTexts = Iterable[tuple[str, Sequence[str]]]
type _Votes[Key] = Counter[tuple[Key, str]]
"""How often each piece was seen for a token or a pair of tokens."""

_SENTENCE_MARKS = ".!?。！？"
# Quotation marks are omitted: a table of token pairs cannot keep them balanced.
_SEPARATOR = re.compile(rf"\s*([,;:，、；：{_SENTENCE_MARKS}])\s*")
_CLOSING_CHARACTERS = " \"'”」"
# From this size on, a token pair that was seen once is more often a typo than a convention.
_LARGE_CORPUS_TEXTS = 1000


def learn_text_style(read_texts: Callable[[], TokenizedTexts], vocabulary: Vocabulary) -> TextStyle:
    """Iterates twice: to collect the irregular pieces, then to count their tokens and pairs."""
    votes = _StyleVotes(vocabulary)
    for text, tokens in read_texts():
        votes.add_text(text, tokens)
    candidate_pairs = {pair for pair, _ in itertools.chain(votes.after, votes.before)}
    token_totals, pair_totals = Counter[str](), Counter[tuple[str, str]]()
    initial_totals = Counter[str]()
    for _, tokens in read_texts():
        initial_totals[tokens[0]] += 1
        token_totals.update(tokens[1:])
        pair_totals.update(filter(candidate_pairs.__contains__, itertools.pairwise(tokens)))

    # A first word shows its spelling ("TV") less reliably, so it decides only if none other does.
    initial_pieces = _select_majorities(votes.initial_tokens, initial_totals, 1)
    candidates = {token: piece for token, piece in initial_pieces if not token_totals[token]}
    candidates.update(_select_majorities(votes.tokens, token_totals, 1))
    # A digit and a letter are the left contexts with which a piece could merge into one token.
    pieces = {
        token: piece
        for token, piece in candidates.items()
        if all(vocabulary.has_same_tokens(p + piece, p + votes.get_plain(token)) for p in "x1")
    }
    min_count = 1 if votes.endings.total() < _LARGE_CORPUS_TEXTS else 2
    pieces_after: dict[str, dict[str, str]] = {}
    pieces_before: dict[str, dict[str, str]] = {}
    for (previous, token), piece in _select_majorities(votes.after, pair_totals, min_count):
        prefix, plain = votes.get_plain(previous), votes.get_plain(token)
        is_new = piece != pieces.get(token, plain)
        if is_new and vocabulary.has_same_tokens(prefix + piece, prefix + plain):
            pieces_after.setdefault(token, {})[previous] = piece
    for (token, following), piece in _select_majorities(votes.before, pair_totals, min_count):
        if piece != pieces.get(token) and vocabulary.has_same_tokens(piece, votes.get_plain(token)):
            pieces_before.setdefault(token, {})[following] = piece
    return TextStyle(
        capitalizes_first=votes.initial_cases[True] > votes.initial_cases[False],
        final_punctuation=max(sorted(votes.endings), key=votes.endings.__getitem__, default=""),
        pieces=pieces,
        pieces_after=pieces_after,
        pieces_before=pieces_before,
    )


def _select_majorities[Key](
    votes: _Votes[Key], totals: Counter[Key], min_count: int
) -> Iterator[tuple[Key, str]]:
    for (key, piece), count in sorted(votes.items()):
        if count >= min_count and 2 * count > totals[key]:
            yield key, piece


class _StyleVotes:
    """Counts only the pieces that differ from the plain ones, so memory stays small."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.initial_cases, self.endings = Counter[bool](), Counter[str]()
        self.initial_tokens: _Votes[str] = Counter()
        self.tokens: _Votes[str] = Counter()
        self.after: _Votes[tuple[str, str]] = Counter()
        self.before: _Votes[tuple[str, str]] = Counter()

    def get_plain(self, token: str) -> str:
        """The piece without any style; empty for a token outside the vocabulary."""
        return self._vocabulary.pieces[self._vocabulary.ids.get(token, UNKNOWN)]

    def add_text(self, text: str, tokens: Sequence[str]) -> None:
        last_character = text.rstrip(_CLOSING_CHARACTERS)[-1:]
        self.endings[last_character if last_character in _SENTENCE_MARKS else ""] += 1
        if text[0].isupper() or text[0].islower():
            self.initial_cases[text[0].isupper()] += 1
        if text[0].lower() + text[1:].rstrip(" .") != " ".join(tokens):
            self._add_pieces(normalize_unicode(text).replace("’", "'"), tokens)

    def _add_pieces(self, text: str, tokens: Sequence[str]) -> None:
        previous, previous_name_piece = "", ""
        forms = [self.get_plain(token).strip() or token for token in tokens]
        for token, (gap, spelling) in zip(tokens, _align_forms(text, forms), strict=True):
            plain, name_piece = self.get_plain(token), ""
            piece = plain.removesuffix(token) + spelling
            is_literal = plain.strip() == token  # False for an unknown token and for a bracket.
            if is_literal and not previous and spelling[1:] != token[1:]:
                self.initial_tokens[token, piece] += 1
            if is_literal and previous:
                if not gap and not (previous[-1].isalnum() and token[0].isalnum()):
                    piece = spelling  # As in "50%" and "$5".
                separator = _SEPARATOR.fullmatch(gap)
                mark = separator[1] if separator else ""
                if not (mark and mark in _SENTENCE_MARKS):
                    if piece != plain:
                        self.tokens[token, piece] += 1
                    if spelling != token and not mark:
                        name_piece = piece
                if name_piece and previous_name_piece:
                    self.before[(previous, token), previous_name_piece] += 1
                piece = mark + (piece if mark.isascii() else spelling)
                if piece != plain and self.get_plain(previous):
                    self.after[(previous, token), piece] += 1
            previous, previous_name_piece = token, name_piece


def _align_forms(text: str, forms: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields the text before each lower-case form, and the form's spelling.

    One that the tokenizer rewrote, such as "1/2" for "½", is yielded as it is, after a space.
    """
    # One character at a time where lower-casing would shift the offsets, as for "İ".
    lowered = text.lower() if text.isascii() else "".join(c.lower()[0] for c in text)
    end = 0
    for form in forms:
        if (start := lowered.find(form, end)) < 0:
            yield " ", form
        else:
            yield text[end:start], text[start : start + len(form)]
            end = start + len(form)
