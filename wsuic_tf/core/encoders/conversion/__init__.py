"""Builds a model for a timm or transformers checkpoint, and assigns its converted weights."""
