"""What all losses share: argument checks, fault messages, autograd, custom ops and saved state.

A loss subclasses `loss.Loss`, and its callers go through `dispatch.run`.
"""
