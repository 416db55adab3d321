"""The trainer service: data, coordinator, learner and run folder. Not a public API."""
