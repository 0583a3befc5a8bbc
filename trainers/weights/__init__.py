"""The weights that a command starts from: model files, published models and pretrained backbones."""
