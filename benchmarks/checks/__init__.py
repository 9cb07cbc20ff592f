"""The steps of `make gpu-check`, and the processes that they work in."""
