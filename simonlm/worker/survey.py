from simonlm.worker.fetch_process import fetch_and_inspect as fetch_and_inspect  # Moved there.
