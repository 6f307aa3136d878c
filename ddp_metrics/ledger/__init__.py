"""Values by name, as `log` takes them in a raw loop, under Lightning and in a Hugging Face Trainer."""
