"""Corrupts models at random, and prints each that the host survives alone but not with NeonLite attached.

uv run tests/damage.py FIRST_SEED COUNT
"""

import sys

from support.model_corruption import iter_failures

if __name__ == "__main__":
    first_seed, count = map(int, sys.argv[1:])
    failure_count = 0
    for failure in iter_failures(range(first_seed, first_seed + count)):
        print(failure, flush=True)
        failure_count += 1
    print(f"{count} models, {failure_count} failed")
    sys.exit(bool(failure_count))
