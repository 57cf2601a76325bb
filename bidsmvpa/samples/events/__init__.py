"""From events tables to labelled rows, blocks, targets and nuisances. No image is read here."""
