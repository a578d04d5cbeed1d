"""Nearest neighbours with Sinkhorn normalisation."""
