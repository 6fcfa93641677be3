import sys

from arena_broker.daemon import main

sys.exit(main(sys.argv[1:]))
