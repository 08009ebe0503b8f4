"""Runs each loaded model in a child process, using chat/ and engine/. Start at worker.py."""
