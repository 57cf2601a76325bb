"""The names and formats of all outputs. An analysis is stored completely or not at all."""
