"""First-order optimizers: the update rules, and what runs them."""
