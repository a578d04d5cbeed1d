"""Relations between instances, from image-level labels."""
