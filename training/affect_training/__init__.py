"""PyTorch models, data readers, training and evaluation."""
