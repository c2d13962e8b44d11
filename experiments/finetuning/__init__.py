"""Fine-tuning beside Transformers and PEFT."""
