"""The way from a public linear function to a backend: straight there, or through an operator."""
