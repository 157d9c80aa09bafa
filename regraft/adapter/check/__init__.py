"""The probe and the self-check, which decide whether a model may be paged."""
