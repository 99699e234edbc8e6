import sys

from affect_server.cli import main

sys.exit(main())
