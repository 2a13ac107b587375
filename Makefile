PYTHON ?= python3

.PHONY: install demo test test-all lint benchmark

install demo test test-all lint:
	@$(PYTHON) scripts/dev.py $@

benchmark:
	@$(PYTHON) scripts/dev.py $@ --gsm8k "$(GSM8K)"
