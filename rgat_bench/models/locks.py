"""Holds the locks around what borrows global state, or changes a module for a while."""

from threading import RLock

from numba.core.compiler_lock import global_compiler_lock

from rgat_bench.host.forks import hold_across_forks

MODEL_MAKING = RLock()
"""Only one thread at a time may make or import a model."""
TABLE_SWAPPING = RLock()
"""Is held while a module runs with a subgraph's rows in place of one of its own tables."""

# A thread that holds one of these may go on to take a later one.
hold_across_forks(MODEL_MAKING, TABLE_SWAPPING, global_compiler_lock)
