"""One file for each distribution: its options, parameters and mode."""
