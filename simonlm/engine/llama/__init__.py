"""The only package that calls llama.cpp. Importing its modules does not load the library."""
