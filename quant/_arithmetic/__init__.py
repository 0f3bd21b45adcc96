"""The exact integer and float32 arithmetic that the runtimes' rules are made of.

Scales are positive, normal float32 values. Known scales are worked out on the host, so they add
nothing to a graph. Nothing here has a derivative.
"""
