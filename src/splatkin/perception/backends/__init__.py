"""Implementations of `KeypointDetector`."""
