"""Helpers shared by tests, benchmarks and recipes. An editable install puts this package on the path."""
