"""The judge service: graders, model backends, and their HTTP and gRPC fronts. Not a public API."""
