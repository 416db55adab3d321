"""vLLM as the engine, reached over HTTP only."""
