"""From logits to tokens: the caller's parameters, processors, constraints and draws."""
