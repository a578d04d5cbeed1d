"""A job's HTML report, and the images that stages store for it."""
