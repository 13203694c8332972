"""Tables of features: type inference, parsing, and encoding as a float32 matrix."""
