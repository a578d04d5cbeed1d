"""Object classification and instance segmentation from image-level labels."""
