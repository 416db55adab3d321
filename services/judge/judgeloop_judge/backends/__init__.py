"""The models that graders ask."""
