"""The chat layer: it turns a ChatRequest into an engine Job, and the Job's tokens into events."""
