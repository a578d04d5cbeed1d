"""Strategies, precision and stateless random numbers."""
