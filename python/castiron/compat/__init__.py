"""Other libraries' interfaces, on Castiron."""
