"""`affectserve evaluate`: scores a service through its API, with judges that had no part in its models."""
