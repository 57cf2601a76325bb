"""The methods and results text for a paper, with its references."""
