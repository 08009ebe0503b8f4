"""A ChatRequest becomes a Job, and its tokens become events."""
