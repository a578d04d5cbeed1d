"""A captioner from concepts and unpaired sentences."""
