"""What a run may do: models, config layers, trust and rule matching."""
