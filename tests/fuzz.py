"""Command line of the random graph fuzzer. support/fuzzing.py describes the arguments."""

import sys

from support.fuzzing import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
