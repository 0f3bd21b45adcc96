"""A network as layers between tensors, in the terms of no file format.

`graph` is the frozen form that a model holds, and `layers` has the types of layer. `draft` is the
form that can be edited, `rewriter` edits it by rules, and `passes` has the rules. `target` is how
a file format states its limits, and `plain` is the form that is stored.
"""
