"""The load driver and the benchmark."""
