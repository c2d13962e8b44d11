"""The vision transformer: Fashion-MNIST beside PyTorch, and a picture on several devices."""
