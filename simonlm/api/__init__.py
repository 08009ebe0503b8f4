"""The HTTP API: a folder for each dialect, and beside them the code that dialects share."""
