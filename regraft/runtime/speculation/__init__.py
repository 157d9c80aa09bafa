"""Speculation: something cheap proposes the next tokens, and one step of the model checks them all.

The sampler chooses each token from the model's own logits, with a random number that depends only on its position.
A proposal merely lets it go on to the next row. So the output is the same as without speculation, sampled or greedy.
"""
