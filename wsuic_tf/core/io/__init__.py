"""Errors, logging, atomic writes, TFRecord tables, weight files and format versions."""
