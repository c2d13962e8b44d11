"""Running a trained model, beside CTranslate2, llama.cpp and ONNX Runtime."""
