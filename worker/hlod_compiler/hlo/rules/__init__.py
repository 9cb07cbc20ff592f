"""Holds the rules that give each op's shape. A rule raises a Fault where the operands or attributes make no sense."""
