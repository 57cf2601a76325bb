"""Reading and writing: BIDS datasets, tables, images and derivatives."""
