"""Parsers for users' caption, sentence, label and image files."""
