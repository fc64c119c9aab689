"""Where a run's rows go. An output is the only record of which rows are done, and outlives a kill."""
