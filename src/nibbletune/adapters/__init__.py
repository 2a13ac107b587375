"""Adapters on any nn.Module: their settings, targets, layers and merging. Needs only torch."""
