"""`make bench`: SimonLM against llama-server, over HTTP, in one run."""
