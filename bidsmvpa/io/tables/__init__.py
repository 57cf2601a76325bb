"""Tables that users write: parsing, row filters, and a reader for each kind."""
