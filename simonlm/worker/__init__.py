"""One loaded model in a child process, which joins chat/ and engine/. Start at worker.py."""
