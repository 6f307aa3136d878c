"""The base class, one file for each metric, and the collection."""
