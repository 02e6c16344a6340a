"""Pictures of models and of comparisons. They need matplotlib, which is the extra `plot`."""
