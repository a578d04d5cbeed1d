"""Captioners behind one interface."""
