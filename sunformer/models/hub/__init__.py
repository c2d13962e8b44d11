"""Import and export in Hugging Face's format."""
