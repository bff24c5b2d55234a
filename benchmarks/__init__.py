"""Each public module here has `run(data)`, which yields one `Result` for each figure."""
