"""The HTTP API: a folder for each dialect (OpenAI's, Anthropic's), and the code they share."""
