"""Loading, validation and splitting of the user's files and arrays."""
