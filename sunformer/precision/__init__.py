"""Mixed precision: dtype policies, dynamic loss scaling and calibration, for anyone's model."""
