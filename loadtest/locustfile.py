"""Load test of every RPC. docs/load-testing.md has its options.

locust -f loadtest/locustfile.py -H 127.0.0.1:50051 --headless -u 8 -t 30s
"""

from affect_loadtest.swarm.locustfile import *  # noqa: F403
