"""Having a model write: one engine for single answers, batches and the server."""
