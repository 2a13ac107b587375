"""Files to records, and records to tokens with a mask of what is trained on."""
