"""One file a loop. Each has `run(workload, folder, mark, **options)`, which returns the weights.

A loop calls `mark()` before its first round and after every round.
"""
