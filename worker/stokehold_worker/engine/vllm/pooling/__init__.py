"""Embed and pool jobs."""
