"""Second-order calibration: concentrations from a joint CP fit of standards and unknowns."""
