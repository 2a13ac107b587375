"""Everything that attaches to transformers."""
