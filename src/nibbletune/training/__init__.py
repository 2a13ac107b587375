"""Training and evaluation. Not named `train`, which is the public function."""
