"""Holds the schedules for matrix products whose operands the per-element emitter computes as they are read."""
