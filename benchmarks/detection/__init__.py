"""What a guard catches of attacks that ignore it."""
