"""Plans: finding one, tuning when there is none, and writing it into a program. docs/plans.md is the manual.

`cache`, `tuning` and `timing` serve every kind of problem. `convolution`, `gemm` and `kernel` are the kinds.
"""
