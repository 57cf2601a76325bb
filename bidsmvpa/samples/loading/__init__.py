"""Read the images of one subject, or of all, into ``Samples``."""
