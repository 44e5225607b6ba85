"""What users touch. The only layer that knows the current agent."""
