"""Functions on arrays. They work in anyone's model and know nothing of our configs."""
