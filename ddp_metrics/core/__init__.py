"""The base class, the collection, and all that takes a metric from its states to a result over the ranks."""
