"""The arithmetic of an update, three times over: for the CPU, in Triton and in plain torch."""
