"""Packed tensors and the layers that hold them. Needs only torch."""
