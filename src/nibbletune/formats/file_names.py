"""The names of other tools' files, for code that looks into a folder before torch is imported."""

ADAPTER_CONFIG = "adapter_config.json"
DIFFUSERS_WEIGHTS = "pytorch_lora_weights.safetensors"
GGUF_MODEL, GGUF_ADAPTER = "model.gguf", "adapter.gguf"
SENTENCE_MODULES = "modules.json"
SENTENCE_TEXT, SENTENCE_MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
PIPELINE_INDEX = "model_index.json"
