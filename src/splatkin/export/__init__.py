"""Exporters for PLY, SPZ, GLB, BVH and a web player. `formats.py` has the table of formats."""
