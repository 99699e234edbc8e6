"""Retrieve, discriminate and rewrite: the flow behind `Retrieve`, `Classify` and `Rewrite`."""
