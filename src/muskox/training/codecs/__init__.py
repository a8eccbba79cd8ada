"""What a client sends: its change to the model, encoded by one chain. Start at `chain.py`."""
