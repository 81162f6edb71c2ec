"""Devices, memory, threads, Numba configuration and SIMD vectors."""
