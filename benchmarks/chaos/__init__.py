"""Jobs under faults, and a checker of what their clients saw. `python -m benchmarks.chaos --help`"""
