"""Scores for each token, from logits."""
