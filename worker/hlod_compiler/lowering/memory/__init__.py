"""Decides in which order a module's instructions run, and where each array lies.

1. `flatten` turns instructions into steps over buffers, with a copy wherever one could be needed.
2. `ordering` orders the steps of each block.
3. `liveness` finds when each buffer holds a value, on one timeline for the whole module.
4. `coalesce` joins buffers that are never live together, which removes most copies and updates arrays in place.
5. `arena` packs what is left into one buffer of temporaries.

If a loop still copies an array in each turn, `double_buffering` plans again with that loop unrolled.
"""
