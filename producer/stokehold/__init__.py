"""Stokehold."""
