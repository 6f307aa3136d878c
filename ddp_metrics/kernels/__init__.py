"""Arithmetic on one rank: the input convention, the state table, and the CPU, plain-torch and Triton paths."""
