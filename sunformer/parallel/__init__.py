"""Device meshes."""
