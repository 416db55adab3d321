"""Stubs generated from proto/judgeloop/v1 by `make stubs`."""
