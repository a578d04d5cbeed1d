"""The options that control a trained model's captions. Does not import TensorFlow."""

import re
from collections.abc import Iterable
from typing import Any

import pydantic

from wsuic_tf.core.io.errors import UserError
from wsuic_tf.core.io.files import compute_fingerprint
from wsuic_tf.core.settings import Settings
from wsuic_tf.core.text.tokenizer import tokenize

_MAX_BANNED_WORD_LENGTH = 100


class CaptionOptions(Settings):
    """None selects the model's own value."""

    beam_size: int | None = pydantic.Field(default=None, ge=1, le=64)
    num_captions: int | None = pydantic.Field(default=None, ge=1, le=64)
    max_length: int | None = pydantic.Field(default=None, ge=1, le=255)
    """In tokens, without the end token."""
    banned_words: tuple[str, ...] = ()
    """Words and phrases: lower case, sorted and distinct."""
    raw_text: bool = False

    @pydantic.field_validator("banned_words", mode="before")
    @classmethod
    def _normalize_banned_words(cls, value: Any) -> Any:
        entries = re.split("[,，、]", value) if isinstance(value, str) else value or ()
        if not isinstance(entries, Iterable):
            return value
        words = {" ".join(str(entry).lower().split()) for entry in entries} - {""}
        for word in words:
            if len(word) > _MAX_BANNED_WORD_LENGTH or not tokenize(word):
                raise ValueError(
                    f"each entry must be a word or phrase of up to {_MAX_BANNED_WORD_LENGTH} "
                    "characters; punctuation cannot be banned"
                )
        return tuple(sorted(words))

    @classmethod
    def create(cls, **values: Any) -> CaptionOptions:
        """Raises UserError for an invalid value."""
        try:
            return cls(**values)
        except pydantic.ValidationError as error:
            first_error = error.errors()[0]
            reason = first_error["msg"].lower().removeprefix("value error, ")
            value = str(first_error["input"])[:60]
            raise UserError(f"{first_error['loc'][0]}={value}: {reason}") from None

    def get_changes(self) -> dict[str, Any]:
        """The options that are set."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def apply_overrides(self, overrides: CaptionOptions) -> CaptionOptions:
        """Banned words accumulate, so a caller cannot lift a model's own."""
        banned_words = {"banned_words": self.banned_words + overrides.banned_words}
        return self.model_validate(self.get_changes() | overrides.get_changes() | banned_words)

    def format_model_version(self, model_fingerprint: str) -> str:
        """Identifies a model with these options. The prefix keeps it text in a spreadsheet."""
        return f"m{model_fingerprint[:12]}-{compute_fingerprint(self.get_changes())[:8]}"


NO_OPTIONS = CaptionOptions()
