"""The drills of `affectserve drill`. Each module has a `run`, which gives its findings."""
