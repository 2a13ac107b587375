"""What `train --auto` chooses, and how (docs/auto.md)."""
