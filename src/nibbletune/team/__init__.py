"""What lies under `processes.py`: meeting, exchanging, and noticing that one has died."""
