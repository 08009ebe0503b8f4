"""All that touches llama.cpp. Importing a module here does not load the library yet."""
