"""The estimate as a yardstick: beside XLA:GPU's modules, and against the times that an H100 gave."""
