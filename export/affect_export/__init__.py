"""Turns checkpoints into Triton model versions."""
