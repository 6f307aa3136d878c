"""Training and evaluating on many ranks as one process would."""
