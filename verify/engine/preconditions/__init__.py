"""What must hold before an interval from finite networks can carry a verdict on their limit.

`widths` finds how many units the layers need for `firing` and for `parting`, from the `responses`
of their activations and of `compounds` of them. `shares` is about narrow branches. `fluctuation`
and `samples` test the draws themselves: their scatter, their tails, and their trend in 1/n.
Nothing here knows an exact kernel.
"""
