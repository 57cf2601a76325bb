"""The participant, group and demo workflows: read, analyse, store."""
