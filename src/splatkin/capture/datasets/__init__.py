"""Readers for published datasets."""
