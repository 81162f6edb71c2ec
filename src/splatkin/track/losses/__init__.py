"""Loss terms of the whole-sequence optimization."""
