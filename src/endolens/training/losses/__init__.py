"""Loss functions, and the objective that combines them."""
