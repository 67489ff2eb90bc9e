"""On PYTHONPATH, makes every process take a small graph and its checkpoint for MLPerf's own."""

import json
import os

from rgat_bench.harness import official

for name, value in json.loads(os.environ["OFFICIAL_STAND_IN"]).items():
    assert hasattr(official, name)
    setattr(official, name, value)
