"""A Job becomes tokens. Knows nothing of chat or HTTP."""
