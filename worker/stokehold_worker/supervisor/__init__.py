"""Starts a fleet's workers, each in a process of its own, and keeps them running.

It imports neither torch nor vLLM, so a process that ends gives all of its GPU memory back.
"""
