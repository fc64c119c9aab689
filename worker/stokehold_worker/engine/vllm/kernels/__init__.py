"""Triton kernels for what vLLM's own do slowly, or not at all."""
