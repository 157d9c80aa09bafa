"""Pictures, sound and source texts: what a model does with them before its decoder layers."""
