"""The work of the evaluate and report commands, and of sweeps."""
