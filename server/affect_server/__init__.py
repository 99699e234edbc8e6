"""The gRPC service, its client and the code that runs inside Triton."""
