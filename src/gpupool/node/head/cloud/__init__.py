"""The head of a cloud pool that sizes itself. It launches, lists and ends nodes, and listens to none of them."""
