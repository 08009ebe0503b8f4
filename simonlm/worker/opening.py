from simonlm.worker.model_process import load_runner as load_runner  # Moved there.
