"""Defines HLO's graph and its ops, and reads and writes its text."""
