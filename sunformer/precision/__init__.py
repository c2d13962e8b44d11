"""Dtype policies, loss scaling and calibration. They work on anyone's model."""
