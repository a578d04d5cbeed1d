"""The data directory: `prepare` writes it from users' files, and `Dataset` reads it."""
