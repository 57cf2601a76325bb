"""BIDS datasets and their preprocessing derivatives, read into records."""
