"""JSON schemas: what a grammar can enforce of one, and checking the rest afterwards."""
