"""The manual. It is a package only so that `python -m docs.generate` has one module path."""
