"""What a run does to its rows. Each step takes batches and gives batches."""
