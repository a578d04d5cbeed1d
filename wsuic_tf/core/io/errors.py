"""The errors that the command line shows without a traceback."""

from pathlib import Path


class UserError(Exception):
    """An error that the user can correct. The message is one line: the cause, then the fix."""


class CorruptFileError(UserError):
    """A file that this package wrote is truncated, altered or unparsable."""

    def __init__(
        self, path: str | Path, cause: object, remedy: str = "restore it from a backup"
    ) -> None:
        super().__init__(path, cause, remedy)
        self.path, self.cause, self.remedy = Path(path), cause, remedy

    def __str__(self) -> str:
        return f"{self.path} is corrupt ({self.cause}); {self.remedy}"
