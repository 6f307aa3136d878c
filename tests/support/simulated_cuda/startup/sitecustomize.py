"""Python runs this as it starts, in each process that has this folder on its PYTHONPATH."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[4]))
from tests.support.simulated_cuda.activation import activate

del sys.path[0]
activate()
