"""Pictures of a race's results, and the page that holds them."""
