"""Holds the passes over the HLO graph. Each changes a module in place, in time linear in its size."""
