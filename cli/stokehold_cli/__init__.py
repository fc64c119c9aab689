"""The `stokehold` command."""
