"""Training between real processes, on links that are limited in rate and delay."""
