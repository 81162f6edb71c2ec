"""Implementations of `BodyRegressor`."""
