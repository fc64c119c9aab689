"""What an engine's start needs: its arguments and environment, mends to vLLM, and why a start failed."""
