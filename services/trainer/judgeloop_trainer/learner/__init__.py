"""The learner: its own process, which is torch and knows no service. It needs no pydantic."""
