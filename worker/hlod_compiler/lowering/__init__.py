"""Lowers fused HLO to LMHLO, and LMHLO to the tfrt_gpu program."""
