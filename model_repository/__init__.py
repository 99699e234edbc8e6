"""Triton configs, which `Repository.prepare` copies into a new model repository."""
