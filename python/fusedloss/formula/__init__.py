"""Losses from plain NumPy functions: traced, differentiated and run as a register program."""
