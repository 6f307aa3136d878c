"""The kinds of state: how each is kept, updated and reset, and how its copies from several ranks combine."""
