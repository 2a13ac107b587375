"""Finding a command's mistakes before torch is imported, by the rules that its job applies."""
