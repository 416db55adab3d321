"""The rollout service: engines, adapters, and their gRPC and HTTP fronts. Not a public API."""
