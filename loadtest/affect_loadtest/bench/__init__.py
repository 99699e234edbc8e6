"""`affectserve bench`: the service through gRPC beside its peers, in turns, on the same cores and prompts."""
