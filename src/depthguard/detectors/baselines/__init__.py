"""The detectors that the HAMPER and AttackDist papers compare themselves with."""
