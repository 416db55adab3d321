"""The embedded engine: transformers on any torch device, for laptops and tests."""
