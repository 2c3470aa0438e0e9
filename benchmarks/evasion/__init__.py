"""What attackers achieve who know the guard, or probe it."""
