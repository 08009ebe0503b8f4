"""The routes that only llama-server has: `/completion`, `/infill`, `/props` and the like."""
