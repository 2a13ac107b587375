"""The public objects, and whole jobs other than training."""
