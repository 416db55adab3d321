"""What the services share: the recipe schema, the gRPC stubs and serving. Not a public API."""
