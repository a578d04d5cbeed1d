"""The tokenizer of training and scoring: by word, or by character in scripts without spaces."""

import re
from collections.abc import Iterable
from typing import Literal, cast

import regex

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.text.treebank import normalize_unicode, tokenize_words

type TokenUnit = Literal["words", "characters"]

TOKEN_UNITS: tuple[TokenUnit, ...] = ("words", "characters")

UNSPACED_SCRIPTS = r"[\p{Han}\p{Hiragana}\p{Katakana}ー〆\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
"""A character class, valid in both `regex` and TensorFlow's RE2."""

# A base character with its combining marks. The Thai and Lao vowel AM combines like a mark.
_UNSPACED_CHARACTER = regex.compile(
    rf"(?![\p{{Nd}}\p{{P}}]){UNSPACED_SCRIPTS}[\p{{M}}\u0e33\u0eb3]*"
)
_WORD_SEPARATOR = regex.compile(
    rf"(?<={_UNSPACED_CHARACTER.pattern})\s++(?={_UNSPACED_CHARACTER.pattern})"
)
_UNSPACED_PUNCTUATION = regex.compile(r"(?=\p{P})[\u00b7\u0e00-\u17ff\u3000-\uffff]")
# Only these get NFKC, which would also decompose the Thai vowel AM.
_WIDTH_VARIANTS = re.compile(r"[\uff00-\uffef]+")

_MIN_UNSPACED_TEXT_SHARE = 0.05
# Segmented text has a space every 2 to 4 characters; ordinary Thai has one per clause.
_MAX_SEGMENTED_WORD_LENGTH = 6

_START_MARKER = re.compile(r"(?i)\s*+(?:[<\[](?:start|sos|bos|cls|s)[>\]]|startseq\b)")
_END_MARKER = regex.compile(r"(?ir)(?:[<\[](?:end|eos|sep|/s|pad)[>\]]\s*|\bendseq\s*)+")


def tokenize(text: str, unit: TokenUnit = "words") -> list[str]:
    """Returns lower-case tokens without punctuation. No token is empty or contains white space.

    With `unit="characters"`, each character of a script that is written without spaces is a token.
    Words in other scripts and numbers are tokenised as with `unit="words"`.
    """
    if "<" in text or "[" in text or "seq" in text:
        text = _strip_sequence_markers(text)
    if unit == "characters":
        text = _WIDTH_VARIANTS.sub(lambda match: normalize_unicode(match[0], "NFKC"), text)
        text = _UNSPACED_CHARACTER.sub(r" \g<0> ", _UNSPACED_PUNCTUATION.sub(" ", text))
    return tokenize_words(text)


def _strip_sequence_markers(text: str) -> str:
    """Removes another model's start and end tokens, such as `<start>` and `endseq`."""
    if start := _START_MARKER.match(text):
        text = text[start.end() :]
    if end := _END_MARKER.match(text):  # The (?r) flag anchors the match at the end.
        text = text[: end.start()]
    return text


def detect_token_unit(texts: Iterable[str]) -> TokenUnit:
    """Returns "characters" if 5% of `texts` or more are in a script without spaces, unless they
    are already segmented into words. Iterates once, in constant memory."""
    text_count = unspaced_text_count = character_count = separator_count = 0
    for text in texts:
        text_count += 1
        if not text.isascii():
            count = len(_UNSPACED_CHARACTER.findall(text))
            if count > len(text.split()) / 2:  # Excludes a short quotation in a spaced sentence.
                unspaced_text_count += 1
                character_count += count
                separator_count += len(_WORD_SEPARATOR.findall(text))
    is_segmented = character_count <= _MAX_SEGMENTED_WORD_LENGTH * separator_count
    if is_segmented or unspaced_text_count < _MIN_UNSPACED_TEXT_SHARE * text_count:
        return "words"
    return "characters"


def parse_token_unit(tokenize: str) -> TokenUnit | None:
    """Validates a value of `--tokenize`. Returns None for "auto"."""
    if tokenize == "auto":
        return None
    if tokenize not in TOKEN_UNITS:
        raise UserError(f"--tokenize={tokenize} is invalid; use auto, words or characters")
    return cast(TokenUnit, tokenize)
