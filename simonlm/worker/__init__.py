"""One loaded model: chat/ and engine/ joined in a child process."""
