"""Statistics by group. A slot is a group's number within one task's state."""
