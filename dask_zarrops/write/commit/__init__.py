"""The work area, the swap and resuming: what makes a write appear whole or not at all."""
