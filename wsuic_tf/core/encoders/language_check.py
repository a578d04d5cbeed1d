"""Rejects a non-English corpus for a text tower that was trained on English."""

import functools
from collections.abc import Sequence

from py3langid.langid import MODEL_FILE, LanguageIdentifier

from wsuic_tf.core.encoders.text import canonicalize_text
from wsuic_tf.core.io.console import log
from wsuic_tf.core.io.errors import UserError

MULTILINGUAL_CHECKPOINT = "google/siglip2-base-patch16-224"

# Short or technical English is often ranked first as another language, but with a low probability,
# and English keeps some. The identifier's uniform prior is 0.007.
_MAX_ENGLISH_PROBABILITY = 0.005
_MIN_CONFIDENT_PROBABILITY = 0.5
# Short non-English sentences are not confident either, because related languages share the
# probability. They count only if they are the majority.
_MAX_CONFIDENT_SHARE, _MAX_UNLIKELY_SHARE = 0.1, 0.5
# Scientific names and identifiers are common in English captions.
_EXEMPT_LANGUAGES = ("la", "zxx")


@functools.cache
def _load_identifier() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def require_english(sentences: Sequence[str], encoder_name: str) -> None:
    """Raises `UserError` if many of `sentences` are not English, and logs a smaller share."""
    unlikely: list[tuple[float, str]] = []
    for sentence in sentences:
        ranking = _load_identifier().rank(canonicalize_text(sentence))
        language, probability = ranking[0]
        if dict(ranking)["en"] < _MAX_ENGLISH_PROBABILITY and language not in _EXEMPT_LANGUAGES:
            unlikely.append((probability, sentence))
    confident_count = sum(probability >= _MIN_CONFIDENT_PROBABILITY for probability, _ in unlikely)
    is_rejected = confident_count > _MAX_CONFIDENT_SHARE * len(sentences) or len(
        unlikely
    ) > _MAX_UNLIKELY_SHARE * len(sentences)
    if not (is_rejected or confident_count):
        return
    message = (
        f"{len(unlikely) if is_rejected else confident_count} of {len(sentences)} sampled "
        f"sentences are not English, such as {max(unlikely)[1][:60]!r}, and {encoder_name} embeds "
        f"only English; use --set=encoder.name={MULTILINGUAL_CHECKPOINT}"
    )
    if is_rejected:
        raise UserError(message)
    log.warning("%s to match them too", message)
