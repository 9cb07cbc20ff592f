"""Does the jobs. A parent process takes them from the queue, and only its children compile or run anything.

parent   admission, consumer ── assignment ── pool ── child
child    entry ── workbench ── compiling (with tuning), running
"""
