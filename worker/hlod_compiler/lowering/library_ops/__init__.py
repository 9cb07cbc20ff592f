"""Reads LMHLO's library ops, in one place for both their verifier and their lowering.

A reader refuses an op that it cannot make sense of. Whether the sizes agree is for the verifier to say.
"""
