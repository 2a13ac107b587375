"""Text-to-image pipelines of diffusers. Only their denoiser is quantized and trained."""
