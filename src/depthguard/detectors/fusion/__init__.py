"""depthguard's own detector: several groups of signals, and a small network or a novelty score over them."""
