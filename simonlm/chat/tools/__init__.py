"""Tool calls: one file for each format that models are trained on."""
