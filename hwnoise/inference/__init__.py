"""ONNX classifiers, their layers and their input images."""
