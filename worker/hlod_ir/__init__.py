"""Implements the part of MLIR that hlod needs. It is private, and shared by the compiler and the runtime."""
