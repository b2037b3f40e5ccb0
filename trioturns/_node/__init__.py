"""The node: it admits turns, holds their state, and answers for them."""
