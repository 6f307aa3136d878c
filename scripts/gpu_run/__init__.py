"""What `scripts/gpu` runs. The runner itself imports no torch, so no fault of the GPU can stop it."""
