"""What the model can call. Every tool acts inside the sandbox or through its proxy."""
