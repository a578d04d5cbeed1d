"""Separates content words from function words, in English, Chinese and Japanese."""

import regex

from wsuic_tf.core.text.english import FUNCTION_WORDS
from wsuic_tf.core.text.tokenizer import tokenize

# Chinese particles, conjunctions and prepositions, a numeral with its classifier, and hiragana,
# in which Japanese writes its particles and inflections.
_UNSPACED_FUNCTION_WORD = regex.compile(
    r"正?在|[一二两三四五六七八九几这那][个只条群位名辆些张片对匹头]|[的着了和与是有从把被]|"
    r"\p{Hiragana}+"
)
_UNSPACED_DANGLING_TOKENS = frozenset("的在正和与是有从把被向往一两个只のがをにとは")
_WORD = regex.compile(r"\p{L}.*")


def is_dangling_token(token: str) -> bool:
    """Whether a caption that is cut after `token` would read as unfinished."""
    return token in FUNCTION_WORDS or token in _UNSPACED_DANGLING_TOKENS or token == "'s"


def extract_tags(caption: str) -> list[str]:
    """The distinct content words, in lower case and in order.

    Text without spaces is split at its function words and punctuation, which gives phrases.
    """
    tokens = tokenize(_UNSPACED_FUNCTION_WORD.sub(" ", caption))
    words = (word for word in tokens if _WORD.fullmatch(word) and word != "n't")
    return list(dict.fromkeys(word for word in words if word not in FUNCTION_WORDS))
