"""SimonLM serves GGUF models over the OpenAI chat API."""
