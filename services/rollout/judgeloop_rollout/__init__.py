"""The rollout service: engines, adapters, and their gRPC front. Not a public API."""
