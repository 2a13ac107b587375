"""The HTTP routes and their page."""
