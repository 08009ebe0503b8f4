"""The inference engine, which turns a `Job` into tokens. It knows nothing of chat or HTTP."""
