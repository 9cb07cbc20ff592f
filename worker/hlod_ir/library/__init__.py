"""Describes each library call once, for the compiler and the runtime alike. See docs/library-calls.md."""
