"""From a PyTorch module to a network.

The module is run once, on two blank inputs, while each of PyTorch's operations is watched:

- `labels` gives each entry of each tensor a number that says which unit or parameter it holds.
  Views, copies and writes in place only move those numbers, so they need no rules.
- `rules` reads each operation that computes, as a node of a `graph`. `arrangement` finds from the
  labels which node it acts on, and along which axes.
- `writing` turns the nodes that reach the output into layers and branches.
"""
