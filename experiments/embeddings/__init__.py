"""Sentence embeddings beside sentence-transformers, OpenVINO and ONNX Runtime."""
