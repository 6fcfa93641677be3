import sys

from arena_broker.daemon.main import main

sys.exit(main(sys.argv[1:]))
