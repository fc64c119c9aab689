"""How many replicas each model has, and on which GPUs."""
