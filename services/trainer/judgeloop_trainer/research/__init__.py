"""The researcher's work around a run: prepare before it, and merge, infer, eval and compare after it."""
