"""All that passes between the Rust program and Python. `crates/protocol` defines it, and explains the fields."""
