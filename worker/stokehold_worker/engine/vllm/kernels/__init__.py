"""Triton kernels for the attention that FlashAttention does slowly, or not at all."""
