"""From a module and its inputs to the graph that the library plans.

The part of a model that no parameter affects, such as its masks and positions, is its prelude.
Every rank computes what it needs of that. The rest is the body, whose nodes are the plan's ops.
"""
