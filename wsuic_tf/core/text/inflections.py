"""Lemmatization for phrase matching."""

import re

import simplemma
from pluralizer import Pluralizer

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.text import english

_PLURALIZER = Pluralizer()


def check_language(language: str) -> None:
    try:
        simplemma.lemmatize("a", lang=language)
    except ValueError:
        raise UserError(
            f"--language={language} has no dictionary; use a code such as en, de or ru, "
            "or 'none' to match labels without inflections."
        ) from None


def get_lemma(word: str, language: str = "en") -> str:
    return word if language == "none" else simplemma.lemmatize(word, lang=language).lower()


def get_singular(word: str) -> str:
    """Removes only the plural inflection, so that "training" does not match the class "train"."""
    if word in english.FUNCTION_WORDS:  # pluralizer would map "as" to "a" and "does" to "doe".
        return word
    return english.SINGULAR_OVERRIDES.get(word) or _PLURALIZER.singular(word) or word


def get_infinitive(word: str) -> str:
    """Corrects simplemma, which lists some participles, such as "sitting", only as nouns."""
    lemma, stem = get_lemma(word), word.removesuffix("ing")
    if stem == word or not re.search("[aeiouy]", stem):
        return lemma
    if re.search("(ing|x|[aeiou]y)$", stem) and simplemma.is_known(stem, lang="en"):
        return stem  # simplemma returns "swinge", "fixe" and "playe".
    if lemma != word:
        return lemma
    undoubled = re.sub(r"([^ls])\1$", r"\1", stem)
    is_short_stem = re.fullmatch("[^aeiou]*[aeiou][^aeiouwxy]", stem)  # "riding" is ride, not rid.
    candidates = [f"{stem}e", stem] if is_short_stem else [undoubled, stem, f"{stem}e"]
    return next(
        (candidate for candidate in candidates if simplemma.is_known(candidate, lang="en")), lemma
    )


def get_content_lemma(word: str) -> str:
    """Returns the lemma of a word that may be a noun or a verb."""
    if word in english.PLURAL_ONLY:
        return word
    noun = get_singular(word)
    return noun if noun != word or noun in english.NOUNS_IN_ING else get_infinitive(word)
