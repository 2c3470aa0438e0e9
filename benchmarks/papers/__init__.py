"""The tables of the HAMPER and AttackDist papers, measured again."""
